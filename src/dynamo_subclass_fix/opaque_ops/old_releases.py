"""What an operator's call must know of the compiler, which differs between releases."""

from __future__ import annotations

from typing import Any

import torch

from dynamo_subclass_fix.torch_api.release import RELEASE

#: Whether an operator may write to its arguments. Older compilers refuse one, or lose some of its writes.
COMPILES_MUTATING_OPERATORS = RELEASE >= (2, 6)
#: Whether we can tell which of the program's writes Dynamo has yet to make.
KNOWS_PENDING_WRITES = RELEASE >= (2, 4)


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


def has_deferred_assignment(value: object) -> bool:
    """Whether the code being traced has assigned an attribute of this object, which Dynamo does after the graph."""
    translator = getattr(getattr(torch._dynamo.symbolic_convert, "tls", None), "current_tx", None)
    if translator is None:
        return False
    effects = translator.output.side_effects
    return value in effects and effects.is_modified(effects[value])


def note_write(tensor: torch.Tensor) -> None:
    """Have autograd refuse what it saved of this tensor before. Older releases raise for an inference tensor."""
    with torch._C.DisableTorchFunctionSubclass():
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)
