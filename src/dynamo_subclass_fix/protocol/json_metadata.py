"""A wrapper's metadata as JSON. Reading it makes objects only of the enums and records that it is given."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import Any

import torch

from dynamo_subclass_fix.torch_api.introspection import store_attribute

_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (tuple, list, set, frozenset, torch.Size)}
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
#: By name, each kind of value that is stored as text, with the way there and the way back.
_TEXTS: dict[str, tuple[type, Callable[[Any], str], Callable[[str], object]]] = {
    "float": (float, repr, float),
    "complex": (complex, repr, complex),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "device": (torch.device, str, torch.device),
}


def encode(value: Any, classes: Mapping[str, type], where: str) -> object:
    """JSON's own value for None, a bool, an int or a string. Anything else is a pair of its kind and its content."""
    kind, name = type(value), type(value).__qualname__
    if value is None or kind in (bool, int, str):
        return value
    if name in _TEXTS and _TEXTS[name][0] is kind:
        return [name, _TEXTS[name][1](value)]
    if kind in _TORCH_CONSTANTS:
        return ["torch", str(value).removeprefix("torch.")]
    if _SEQUENCES.get(name) is kind:
        return [name, [encode(item, classes, where) for item in value]]
    if kind is dict:
        return [name, [encode(item, classes, where) for item in value.items()]]
    if classes.get(name) is not kind:
        raise TypeError(
            f"dynamo_subclass_fix: {where} holds a {name}, which cannot be stored without pickle. Use numbers, "
            "strings, dtypes, containers, or an enum, a dataclass or a named tuple that a field's annotation names."
        )
    if isinstance(value, enum.Enum):
        return ["object", [name, encode(value.value, classes, where)]]
    names = getattr(value, "_fields", None) or [field.name for field in dataclasses.fields(value)]
    return ["object", [name, {each: encode(getattr(value, each), classes, where) for each in names}]]


def decode(stored: Any, classes: Mapping[str, type]) -> object:
    if not isinstance(stored, list):
        return stored
    kind, content = stored
    if kind in _TEXTS:
        return _TEXTS[kind][2](content)
    if kind == "torch" and isinstance(constant := vars(torch).get(content), _TORCH_CONSTANTS):
        return constant
    if kind in _SEQUENCES or kind == "dict":
        return _SEQUENCES.get(kind, dict)(decode(item, classes) for item in content)
    if kind != "object" or content[0] not in classes:
        raise ValueError(f"{stored!r:.80} is no value that the class's annotations allow")
    return _object(classes[content[0]], content[1], classes)


def _object(cls: Any, state: Any, classes: Mapping[str, type]) -> object:
    if issubclass(cls, enum.Enum):
        return cls(decode(state, classes))
    values = {name: decode(item, classes) for name, item in state.items()}
    if issubclass(cls, tuple):
        return cls(**values)
    record, fields = object.__new__(cls), dataclasses.fields(cls)  # A file may not run a constructor.
    defaults = {field.name: field.default for field in fields if field.default is not dataclasses.MISSING}
    if {*defaults, *values} != {field.name for field in fields}:
        raise ValueError(f"a {cls.__name__} is stored with the fields {list(values)}")
    for name, value in {**defaults, **values}.items():
        store_attribute(record, name, value)
    return record
