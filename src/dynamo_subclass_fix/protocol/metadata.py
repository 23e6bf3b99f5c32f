"""Values that are not tensors. Compiled code is specialised on them, so they must be copied and compared."""

from __future__ import annotations

import copy
import dataclasses
import enum
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from dynamo_subclass_fix.torch_api.introspection import DYNAMO_MARKS, equals_its_copy, stored_attributes

_CONSTANTS = (type(None), bool, int, str, bytes, torch.dtype, torch.device, torch.layout, torch.memory_format)
_SYMBOLS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_COLLECTIONS = (tuple, list, set, frozenset)


def own_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    """A tensor's instance attributes, less the marks that torch leaves on it."""
    return {
        name: value
        for name, value in stored_attributes(tensor).items()
        if name != "_is_param" and not name.startswith(DYNAMO_MARKS)
    }


def tensors_within(value: object, path: str = "", seen: set[int] | None = None) -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor that `value` is or holds, with the expression that reaches it."""
    seen = set() if seen is None else seen
    if isinstance(value, torch.Tensor):
        yield path, value
    elif id(value) not in seen and not isinstance(value, (*_CONSTANTS, enum.Enum, type, type(copy))):
        seen.add(id(value))
        if isinstance(value, Mapping):
            parts = [(f"[{key!r}]", item) for key, item in value.items()]
        elif isinstance(value, _COLLECTIONS):
            parts = [(f"[{index}]", item) for index, item in enumerate(value)]
        else:
            parts = [(f".{name}", item) for name, item in stored_attributes(value).items()]
        for step, item in parts:
            yield from tensors_within(item, path + step, seen)


def tensor_in_metadata(problem: str) -> TypeError:
    remedy = "Give each tensor a field of its own, annotated `torch.Tensor` or `Optional[torch.Tensor]`."
    return TypeError(f"{problem}, which torch.compile treats as a constant. {remedy}")


def checked_metadata(value: object, field: str) -> object:
    """The value as it is stored. Raises TypeError, naming the field, if no guard could check it."""
    if isinstance(value, _CONSTANTS):
        return value
    value = _concrete(value)
    for path, _ in tensors_within(value, field):
        raise tensor_in_metadata(f"{path} is a tensor, but {field} is metadata")
    if not equals_its_copy(value):
        raise TypeError(
            f"{field} cannot be compared: {value!r} does not equal a copy of itself, so every call would recompile. "
            "Use numbers, strings, tuples, enums or dataclasses."
        )
    return value


def _concrete(value: Any) -> object:
    """Specialise on symbolic numbers, and undo FX's replacement of lists and dicts."""
    if type(value) in _SYMBOLS:
        return _SYMBOLS[type(value)](value)
    if type(value) in (tuple, torch.Size):
        return type(value)([_concrete(item) for item in value])
    if type(value) in (list, torch.fx.immutable_collections.immutable_list):
        return [_concrete(item) for item in value]
    if type(value) in (dict, torch.fx.immutable_collections.immutable_dict):
        return {key: _concrete(item) for key, item in value.items()}
    return value


def as_text(value: object) -> str:
    """Differs whenever the metadata differs, even where a `repr` leaves something out."""
    if isinstance(value, (*_CONSTANTS, float, enum.Enum, type)):
        return repr(value)
    if isinstance(value, Mapping):
        parts = [f"{as_text(key)}: {as_text(item)}" for key, item in value.items()]
    elif isinstance(value, (set, frozenset)):
        parts = sorted(map(as_text, value))
    elif isinstance(value, _COLLECTIONS):
        parts = [as_text(item) for item in value]
    elif dataclasses.is_dataclass(value):
        parts = [as_text(getattr(value, field.name)) for field in dataclasses.fields(value)]
    elif type(value).__eq__ is not object.__eq__ and stored_attributes(value):
        parts = [as_text(stored_attributes(value))]
    else:
        return repr(value)
    return f"{type(value).__qualname__}({', '.join(parts)})"
