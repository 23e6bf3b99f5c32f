"""Defining an operator, and keeping one out of CUDA graphs, whose replay repeats its kernels and none of its Python.

To be kept out, an operator needs both the tags `UNCAPTURABLE` and a `host_operand()`. From 2.10 Inductor can capture
around a tagged operator. Where it does not, it gives up on any graph that has a tensor on the host.
"""

from __future__ import annotations

import contextlib
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._subclasses import fake_tensor

from dynamo_subclass_fix.torch_api.release import RELEASE

NAMESPACE = "dynamo_subclass_fix"
_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps") if RELEASE >= (2, 5) else ("cpu", "cuda", "xpu")

LIBRARY = torch.library.Library(NAMESPACE, "FRAGMENT")


def tagged(tags: Sequence[torch.Tag]) -> dict[str, Any]:
    """The keywords for `Library.define`, which takes no tags on old releases."""
    return {"tags": list(tags)} if tags else {}


def define_operator(
    name: str,
    signature: str,
    kernel: Callable[..., object],
    fake: Callable[..., object],
    tags: Sequence[torch.Tag] = (),
) -> torch._ops.OpOverload:
    """Register an operator for every device, and return its overload."""
    layout_tags = [tag for tag in ("needs_exact_strides", "needs_fixed_stride_order") if hasattr(torch.Tag, tag)]
    LIBRARY.define(name + signature, **tagged([*(getattr(torch.Tag, tag) for tag in layout_tags[:1]), *tags]))
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    overload = getattr(getattr(torch.ops, NAMESPACE), name).default

    def run_fake(mode: fake_tensor.FakeTensorMode, _: object, *args: object) -> object:
        with mode:
            return fake(*args)

    if RELEASE >= (2, 2):
        register_fake = getattr(torch.library, "register_fake", None) or torch.library.impl_abstract
        register_fake(f"{NAMESPACE}::{name}", fake, lib=LIBRARY)
    else:
        fake_tensor.register_op_impl(overload)(run_fake)  # type: ignore[attr-defined]
    return overload


def active_autocasts() -> tuple[tuple[str, torch.dtype], ...]:
    """The arguments of `torch.autocast` for each kind of device on which it is on."""
    if RELEASE >= (2, 4):
        kinds = [kind for kind in _AUTOCAST_DEVICES if torch.is_autocast_enabled(kind)]
        return tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds)
    cpu = [("cpu", torch.get_autocast_cpu_dtype())] if torch.is_autocast_cpu_enabled() else []
    cuda = [("cuda", torch.get_autocast_gpu_dtype())] if torch.is_autocast_enabled() else []
    return (*cpu, *cuda)


def has_autocast_rule(name: str, device: torch.device) -> bool:
    """Whether autocast converts the operands of ATen's operator of this name."""
    if device.type not in _AUTOCAST_DEVICES or not hasattr(getattr(torch.ops.aten, name, None), "default"):
        return False
    qualified, key = f"aten::{name}", f"Autocast{device.type.upper()}"
    return torch._C._dispatch_has_kernel(qualified) and torch._C._dispatch_has_kernel_for_dispatch_key(qualified, key)


def autocast_depth() -> int:
    """How many blocks are open, enabled or not."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


@contextlib.contextmanager
def under_autocasts(autocasts: Sequence[tuple[str, torch.dtype]]) -> Iterator[None]:
    with contextlib.ExitStack() as modes:
        for kind, dtype in autocasts:
            modes.enter_context(torch.autocast(kind, dtype))
        yield


def may_have_effects(node: torch.fx.Node) -> bool:
    """Whether a node of Dynamo's graph, or of its subgraphs, must not be run again. Its function says so itself."""
    if node.op == "get_attr":
        region = operator.attrgetter(str(node.target))(node.graph.owning_module)
        return isinstance(region, torch.fx.GraphModule) and any(map(may_have_effects, region.graph.nodes))
    has_effects = getattr(node.target, "has_effects", None) if isinstance(node.target, types.FunctionType) else None
    return has_effects is not None and has_effects(*node.args)


UNCAPTURABLE = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []


def _on_host(device: torch.device | None = None) -> torch.Tensor:
    """Torch 2.1 fakes any operator without tensor arguments by passing it the meta device."""
    return torch.arange(2, device=device or "cpu")  # Torch 2.4 would turn equal values into a C++ kernel.


def _describe(device: torch.device | None = None) -> torch.Tensor:
    """Torch 2.8 and 2.9 capture the unpacking of a tagged operator's results, and then fail at the tuple."""
    if (2, 8) <= RELEASE < (2, 10):
        from torch._inductor.virtualized import NullHandler, V

        if not isinstance(V.graph, NullHandler):
            V.graph.disable_cudagraphs_reason = "an operator of dynamo_subclass_fix that must run at every call"
    return _on_host(device)


#: An operator, as Inductor overlooks the result of `empty`, and builds a C++ kernel for that of `zeros`.
host_operand = define_operator("host_operand", "(*, Device? device=None) -> Tensor", _on_host, _describe)
