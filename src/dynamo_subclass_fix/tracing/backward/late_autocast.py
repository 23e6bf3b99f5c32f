"""A forward pass outside autocast whose `backward()` is called inside, where eager multiplies in lower precision."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._dynamo.output_graph import OutputGraph
from torch._functorch._aot_autograd import runtime_wrappers
from torch.fx import Graph

from dynamo_subclass_fix.torch_api.autograd import is_checkpoint_node
from dynamo_subclass_fix.torch_api.compilation import Compiled, Note
from dynamo_subclass_fix.torch_api.modes import OwnThreadsMode
from dynamo_subclass_fix.torch_api.operators import active_autocasts, under_autocasts
from dynamo_subclass_fix.tracing.watching import watching

Autocasts = tuple[tuple[str, torch.dtype], ...]
_IS_FORBIDDEN = Note("a backward must not be under autocast", bool)
_PRODUCTS = ("mm", "bmm", "mv")
#: The compiler fuses a product with the sum that follows it, which eager computes in full precision.
_FUSED = {"addmm": "mm", "baddbmm": "bmm", "addmv": "mv"}


class _LowerProducts(OwnThreadsMode):
    """Autocast itself skips Inductor's calls, which have `out=`, and would not convert back as autograd does."""

    def __init__(self, autocasts: Autocasts, has_checkpoint: bool) -> None:
        super().__init__()
        self._autocasts, self._has_checkpoint = autocasts, has_checkpoint

    def __torch_dispatch__(self, operator: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        if operator.namespace not in ("aten", "inductor"):
            return operator(*args, **kwargs)
        if name in _PRODUCTS:
            result = self._multiply(name, *args)
        elif name in _FUSED:
            result = kwargs.get("beta", 1) * args[0] + kwargs.get("alpha", 1) * self._multiply(_FUSED[name], *args[1:])
        elif name == "_mm_plus_mm":
            return torch.add(self._multiply("mm", *args[:2]), self._multiply("mm", *args[2:4]), out=args[4])
        else:
            return operator(*args, **kwargs)
        return kwargs["out"].copy_(result) if "out" in kwargs else result

    def _multiply(self, name: str, first: Tensor, second: Tensor) -> Tensor:
        result = multiply_under(self._autocasts, name, first, second)
        # Eager runs a checkpoint again without autocast, and its products look like those of the backward pass.
        if self._has_checkpoint and result.dtype != first.dtype:
            _refuse("checkpoint")
        return result.to(first.dtype)


def multiply_under(autocasts: Autocasts, name: str, first: Tensor, second: Tensor) -> Tensor:
    with under_autocasts(autocasts):  # Autocast would keep its copy of a leaf for later steps.
        return getattr(torch, name)(first.detach(), second.detach())


def _refuse(part: str) -> NoReturn:
    raise RuntimeError(
        "dynamo_subclass_fix: `backward()` is called under `autocast`, but the forward pass ran outside it, and its "
        f"{part} was compiled for that. Call it after the `with` block."
    )


def forbid_late_autocast(output: OutputGraph) -> None:
    """For a backward in which autocast would do more than round each product."""
    _IS_FORBIDDEN.set(output, True)


def allow_late_autocast(
    output: OutputGraph, graph: Graph, compile: Callable[[], tuple[Compiled, list[Any]]]
) -> tuple[Compiled, list[Any]]:
    is_forbidden, has_checkpoint = bool(_IS_FORBIDDEN.peek(output)), any(map(is_checkpoint_node, graph.nodes))
    compiled, functions = compile()
    for function in functions:
        function.backward = staticmethod(_minding_autocast(function, is_forbidden, has_checkpoint))
    return compiled, functions


def _minding_autocast(function: Any, is_forbidden: bool, has_checkpoint: bool) -> Callable[..., object]:
    backward = function.backward

    @torch._dynamo.disable  # `backward()` may be called while Dynamo looks for frames.
    def run(*args: object) -> object:
        if not (autocasts := active_autocasts()):
            return backward(*args)
        if is_forbidden:
            _refuse("`autograd.Function`")
        thread = threading.current_thread()

        def lower(original: Callable[..., object], graph: object, *rest: object, **keywords: object) -> object:
            """Before it comes to its graph, the pass may compile it, and may run a checkpoint's forward again."""
            if graph is not function.compiled_bw or threading.current_thread() is not thread:
                return original(graph, *rest, **keywords)
            with _LowerProducts(autocasts, has_checkpoint):
                return original(graph, *rest, **keywords)

        # If the pass is compiled now, it must serve later calls outside autocast too.
        with torch._C._DisableAutocast(), watching(runtime_wrappers, "call_func_at_runtime_with_args", lower):
            return backward(*args)

    return run
