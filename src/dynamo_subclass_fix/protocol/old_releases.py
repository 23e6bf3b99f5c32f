"""How the protocol for wrapper subclasses differs between releases."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._dynamo

from dynamo_subclass_fix.torch_api.release import RELEASE

#: A property of the class: all that the flatten context holds, as one string.
METADATA_TEXT = "_metadata_as_text"

_loadable: dict[str, Any] = {}


def flattened_names(names: list[str]) -> list[str]:
    """What `__tensor_flatten__`, which must call this directly, returns for these inner tensors.

    2.4 does not guard the flatten context, but guards each attribute that is named to `wrap_tensor`. So that
    caller, and no other, is also told of a string that holds the metadata.
    """
    if RELEASE < (2, 5):
        caller = sys._getframe(2)
        module = caller.f_globals.get("__name__")
        if (module, caller.f_code.co_name) == ("torch._dynamo.variables.builder", "wrap_tensor"):
            return [*names, METADATA_TEXT]
    return names


def allow_construction_in_graph(cls: type) -> None:
    """From 2.5 Dynamo puts the constructor of every flattenable class in the graph; 2.4 keeps a list."""
    if RELEASE < (2, 5):
        torch._dynamo.variables.UserDefinedClassVariable._in_graph_classes().add(cls)


def tell_parameter_classes_apart(cls: Any) -> None:
    """On 2.4 a wrapper that is a Parameter passes for every subclass of it, so DDP takes it for uninitialised."""
    if RELEASE >= (2, 5):
        return

    def is_parameter(tensor: torch.Tensor) -> bool:
        caller = sys._getframe(1)
        is_about_a_subclass = (
            caller.f_code.co_name == "__instancecheck__" and caller.f_locals.get("self") is not torch.nn.Parameter
        )
        return vars(tensor).get("_is_param", False) and not is_about_a_subclass

    cls._is_param = property(is_parameter, lambda tensor, value: vars(tensor).update(_is_param=value))


def is_cut_off_from_inner(size: Sequence[object], stride: Sequence[object] | None) -> bool:
    """Up to 2.5, a symbolic outer size or stride is no graph input, and stays a symbol beside real inner tensors."""
    return RELEASE < (2, 6) and any(isinstance(length, torch.SymInt) for length in (*size, *(stride or ())))


def as_plain_tangent(values: torch.Tensor) -> torch.Tensor:
    """Make a plain tensor fit to be returned by `__coerce_tangent_metadata__`, whose result 2.6 and later flatten."""
    tangent = values.detach()
    if RELEASE >= (2, 6):
        vars(tangent).update(__tensor_flatten__=_nothing_inside)
    return tangent


def _nothing_inside() -> tuple[list[str], None]:
    return [], None


def allow_loading(target: Callable[..., object]) -> None:
    """Let `torch.load(weights_only=True)` use a class or function, in place of an earlier one of the same name."""
    name = f"{target.__module__}.{target.__qualname__}"
    # With its name, the entry is not the one that `safe_globals([target])` takes away when it ends.
    earlier, entry = _loadable.get(name), target if RELEASE < (2, 6) else (target, name)
    # On 2.4 the last one added wins. Later releases keep a set, where any may.
    if earlier is not None and RELEASE >= (2, 5):
        torch._weights_only_unpickler._remove_safe_globals([earlier])
    _loadable[name] = entry
    torch.serialization.add_safe_globals([entry])
