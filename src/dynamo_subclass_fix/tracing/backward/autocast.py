"""Eager's backward pass is under autocast if `backward()` is called there, whereas torch traces it as the forward pass.

So it is traced without. That matters only to its products in full precision, and these ask when they run. Asking costs
time, so the products of a graph that has seen no autocast are ordinary ones, which `late_autocast` intercepts.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables import TorchInGraphFunctionVariable
from torch.fx import Graph, Node

from dynamo_subclass_fix.torch_api.autograd import make_cache_key_differ, nodes_within
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import Compiled, Note, has_failed, is_fullgraph, restart
from dynamo_subclass_fix.torch_api.operators import active_autocasts, autocast_depth, define_operator
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.targets import bare_name, is_product, is_writing
from dynamo_subclass_fix.torch_api.tensors import memory_of, tensors_of
from dynamo_subclass_fix.torch_api.trackers import Translator
from dynamo_subclass_fix.tracing.backward.late_autocast import (
    Autocasts,
    allow_late_autocast,
    forbid_late_autocast,
    multiply_under,
)
from dynamo_subclass_fix.tracing.state import Scope, is_ours_by_the_end, state_of
from dynamo_subclass_fix.tracing.watching import watching

#: Entered while a backward is traced with autocast turned off for it.
_TURNED_OFF = Note("autocast is turned off", Scope)
_NEEDS_AUTOCAST = "a backward needs autocast"
#: Autograd's own formulas multiply with these.
_PRODUCTS = {getattr(torch.ops.aten, name).default: name for name in ("mm", "bmm", "mv")}
_LONG_FORMULAS = {"bilinear", "addbmm", "cdist", "eigh", "svd", "pinv", "pinverse", "lu", "lu_factor", "lu_with_info"}
_LONG_FORMULAS |= {"householder_product", "orgqr", "ormqr"}


class _Caller(threading.local):
    #: Those around the `backward()` that is running. The compiled pass sees neither them nor a context variable.
    autocasts: Autocasts = ()


_caller = _Caller()


def _multiply(name: str, first: Tensor, second: Tensor) -> Tensor:
    return multiply_under(_caller.autocasts, name, first, second).float()


_PRODUCT = define_operator(
    "product_in_backward",
    "(str name, Tensor first, Tensor second) -> Tensor",
    _multiply,
    lambda name, first, second: getattr(torch, name)(first, second),
)


@contextlib.contextmanager
def tracing_without_autocast(tx: Translator) -> Iterator[None]:
    """For the backward of an `autograd.Function`, or a hook."""
    with contextlib.ExitStack() as scopes:
        if active_autocasts() and not has_failed(tx, _NEEDS_AUTOCAST) and is_ours_by_the_end(tx, _TURNED_OFF):
            scopes.enter_context(torch._C._DisableAutocast())
            scopes.enter_context(_TURNED_OFF.of(tx.output))
        scopes.enter_context(watching(TorchInGraphFunctionVariable, "call_function", _note_question))
        yield


def _note_question(original: Callable[..., object], function: Any, tx: Translator, *rest: object) -> object:
    if "autocast" in (name := getattr(function.value, "__name__", "")) and name.endswith("_enabled"):
        _depend_on_autocast(tx, f"a backward calls `{name}`")
    return original(function, tx, *rest)


def _depend_on_autocast(tx: Translator, happened: str) -> None:
    if not is_autocast_turned_off(tx):
        forbid_late_autocast(tx.output)
    elif is_fullgraph(tx):
        state_of(tx.output).assumptions.expect_no_autocast("an `autograd.Function`'s backward or a hook")
    else:
        break_graph(Cause.BACKWARD_AUTOCAST, happened)


def is_autocast_turned_off(tx: Translator) -> bool:
    return bool(_TURNED_OFF.peek(tx.output))


def trace_again_with_autocast(tx: Translator) -> NoReturn:
    """A backward that fails without it shows that this program does call `backward()` within autocast."""
    restart(tx, [_NEEDS_AUTOCAST], _NEEDS_AUTOCAST)


def check_traced_backward(tx: Translator, backward: Graph) -> None:
    """Under autocast the steps after a product would have its lower precision too, and only the product can ask."""
    depth = 0
    for node in backward.nodes:
        depth += {"enter_autocast": 1, "exit_autocast": -1}.get(bare_name(node), 0)
        if not is_product(node):
            continue
        if depth:  # Once it is compiled, nothing shows that this one has chosen its precision.
            forbid_late_autocast(tx.output)
        elif _is_in_full_precision(node) and not (_is_one_product(node) and _is_only_returned(node)):
            _depend_on_autocast(tx, f"a backward calls `{bare_name(node)}` in full precision")


def _is_in_full_precision(node: Node) -> bool:
    return any(fake.dtype is torch.float32 for fake in tensors_of(node))


def _is_one_product(node: Node) -> bool:
    operands = tensors_of(*(each for each in (*node.args, *node.kwargs.values()) if isinstance(each, Node)))
    return bare_name(node) in ("matmul", "mm", "bmm", "linear") and [each.dim() > 1 for each in operands] == [True] * 2


def _is_only_returned(node: Node) -> bool:
    computing = (user for user in node.users if user.op != "output")
    return all(
        memory_of(user) & memory_of(node) and not is_writing(user) and _is_only_returned(user) for user in computing
    )


def _computes_on_with_a_product(node: Node) -> bool:
    """Whether autograd's own formula for it does."""
    name = bare_name(node).removeprefix("linalg_").removesuffix("_ex") if node.op.startswith("call_") else ""
    is_such = name in _LONG_FORMULAS or (is_product(node) and bool(node.kwargs.get("alpha", 1) != 1))
    return is_such and _is_in_full_precision(node) and any(fake.requires_grad for fake in tensors_of(node))


def compile_for_any_autocast(
    output: OutputGraph, graph: Graph, compile: Callable[[], tuple[Compiled, list[Any]]]
) -> tuple[Compiled, list[Any]]:
    """For a graph with a backward pass. `compile` gives the backend's result and AOTAutograd's functions."""
    is_turned_on = any(bare_name(node) == "enter_autocast" and node.args[2] for node in graph.nodes)
    is_chosen = getattr(torch._functorch.config, "backward_pass_autocast", "same_as_forward") != "same_as_forward"
    if is_chosen or has_failed(output.root_tx, _NEEDS_AUTOCAST):
        return compile()
    if formula := next(filter(_computes_on_with_a_product, nodes_within(graph)), None):
        state_of(output).assumptions.expect_no_autocast(f"the gradient of `{bare_name(formula)}`")
    if not (active_autocasts() or is_turned_on):
        return allow_late_autocast(output, graph, compile)
    make_cache_key_differ(
        next(node for node in graph.nodes if node.op.startswith("call_") and node.users), "any_autocast"
    )
    with watching(torch.autograd, "grad", functools.partial(_differentiate, threading.current_thread())):
        compiled, functions = compile()
    for function in functions:
        function.backward = staticmethod(_noting_autocasts(function.backward))
    return compiled, functions


def _differentiate(compiler: threading.Thread, original: Callable[..., object], *args: Any, **kwargs: Any) -> object:
    """Wraps the call by which AOTAutograd records the backward pass."""
    caller = sys._getframe(2).f_globals.get("__name__", "")  # The frame between is that of the wrap.
    if threading.current_thread() is not compiler or not caller.startswith("torch._functorch._aot_autograd"):
        return original(*args, **kwargs)
    depth = autocast_depth()

    def record(create: Callable[..., Node], graph: Graph, *args: Any, **kwargs: Any) -> Node:
        node = create(graph, *args, **kwargs)
        # A backward that enters `autocast` itself, as with `custom_bwd`, has chosen its precision.
        is_open = threading.current_thread() is compiler and node.target in _PRODUCTS and autocast_depth() == depth
        if is_open and node.all_input_nodes[0].meta["val"].dtype is torch.float32:
            node.target, node.args = _PRODUCT, (_PRODUCTS[node.target], *node.args)
        return node

    with torch._C._DisableAutocast(), watching(Graph, "create_node", record):
        return original(*args, **kwargs)


def _noting_autocasts(backward: Callable[..., object]) -> Callable[..., object]:
    @torch._dynamo.disable  # `backward()` may be called while Dynamo looks for frames.
    def run(*args: object) -> object:
        outer, _caller.autocasts = _caller.autocasts, active_autocasts()
        try:
            with torch._C._DisableAutocast():  # A backend that runs operators one by one would be subject to it.
                return backward(*args)
        finally:
            _caller.autocasts = outer

    return run
