"""Defining an operator, and what a call of it must know of the compiler and the thread."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from dynamo_subclass_fix.compat.release import RELEASE

if RELEASE < (2, 1):
    raise RuntimeError(f"opaque needs torch 2.1 or later, and this is torch {torch.__version__}")

NAMESPACE = "dynamo_subclass_fix"
#: Whether an operator may write to its arguments. Older compilers refuse one, or lose some of its writes.
COMPILES_MUTATING_OPERATORS = RELEASE >= (2, 6)

_library = torch.library.Library(NAMESPACE, "FRAGMENT")


def tagged(tags: Sequence[Any]) -> dict[str, Any]:
    """The keywords for `Library.define`, which takes no tags on old releases."""
    return {"tags": list(tags)} if tags else {}


def define_operator(
    name: str, signature: str, kernel: Callable[..., Any], fake: Callable[..., Any], tags: Sequence[Any] = ()
) -> Any:
    """Register an operator for every device, and return its overload."""
    qualified = f"{NAMESPACE}::{name}"
    layout_tags = [tag for tag in ("needs_exact_strides", "needs_fixed_stride_order") if hasattr(torch.Tag, tag)]
    _library.define(name + signature, **tagged([*(getattr(torch.Tag, tag) for tag in layout_tags[:1]), *tags]))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    if RELEASE >= (2, 2):
        register_fake = getattr(torch.library, "register_fake", None) or torch.library.impl_abstract
        register_fake(qualified, fake, lib=_library)
    else:
        _register_fake_by_table(name, fake)
    return getattr(getattr(torch.ops, NAMESPACE), name).default


def _register_fake_by_table(name: str, fake: Callable[..., Any]) -> None:
    from torch._subclasses.fake_tensor import register_op_impl

    def run(mode: Any, operator: Any, *args: Any) -> Any:
        with mode:
            return fake(*args)

    register_op_impl(getattr(getattr(torch.ops, NAMESPACE), name).default)(run)


def base_to_write_through(tensor: torch.Tensor) -> torch.Tensor | None:
    """The base of a view, if a mutating operator must be given that instead.

    Given the view, the compiler makes it anew from the base with the traced strides, even where Inductor has since
    laid the base out differently, as it does with a convolution's result.
    """
    if not COMPILES_MUTATING_OPERATORS:
        return None
    from torch._higher_order_ops.auto_functionalize import get_base
    from torch._subclasses.functional_tensor import FunctionalTensor

    return get_base(tensor) if isinstance(tensor, FunctionalTensor) else None


def is_traced_as_constant(tensor: Any) -> bool:
    """Whether tracers know its values, as of `torch.tensor(1.0)`. They run an operator that takes only such."""
    if type(tensor).__name__ == "FunctionalTensor":  # 2.1 has no such class, and wraps in C++ alone.
        tensor = tensor.elem
    if torch._is_functional_tensor(tensor):
        tensor = torch._from_functional_tensor(tensor)
    return isinstance(tensor, torch._subclasses.FakeTensor) and tensor.constant is not None


def has_deferred_assignment(value: Any) -> bool:
    """Whether the code being traced has assigned an attribute of this object, which Dynamo does after the graph."""
    translator = getattr(getattr(torch._dynamo.symbolic_convert, "tls", None), "current_tx", None)
    if translator is None:
        return False
    effects = translator.output.side_effects
    return value in effects and effects.is_modified(effects[value])


def is_autograd_recording() -> bool:
    """Inside `__torch_dispatch__` gradients may be enabled, but autograd has already recorded the operator."""
    below_autograd = torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutogradFunctionality)
    return torch.is_grad_enabled() and not below_autograd


def note_write(tensor: torch.Tensor) -> None:
    """Have autograd refuse what it saved of this tensor before. Older releases raise for an inference tensor."""
    with torch._C.DisableTorchFunctionSubclass():
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)


def active_autocasts() -> tuple[tuple[str, torch.dtype], ...]:
    """The arguments of `torch.autocast` for each kind of device on which it is on."""
    if RELEASE >= (2, 4):
        kinds = [kind for kind in ("cpu", "cuda", "xpu") if torch.is_autocast_enabled(kind)]
        return tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds)
    cpu = [("cpu", torch.get_autocast_cpu_dtype())] if torch.is_autocast_cpu_enabled() else []
    cuda = [("cuda", torch.get_autocast_gpu_dtype())] if torch.is_autocast_enabled() else []
    return (*cpu, *cuda)
