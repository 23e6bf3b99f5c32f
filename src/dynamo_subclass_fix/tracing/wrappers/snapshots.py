"""Comparing metadata by content, whether or not its classes define `__eq__`."""

from __future__ import annotations

import dataclasses
import enum
import types
from collections.abc import Iterator
from typing import Any

import torch

_ATOMS = (type, enum.Enum, types.FunctionType, types.ModuleType, torch.Tensor, torch.nn.Module)


def is_record(value: object) -> bool:
    """Whether the value is an ordinary object, whose state is its `__dict__`."""
    kind = type(value)
    return not issubclass(kind, _ATOMS) and kind.__new__ is object.__new__ and hasattr(value, "__dict__")


def _parts(value: Any) -> list[Any] | None:
    if isinstance(value, (list, tuple)):
        return list(value)
    if isinstance(value, dict) or is_record(value):
        return [part for item in (value if isinstance(value, dict) else vars(value)).items() for part in item]
    return None


def objects_within(value: object) -> Iterator[Any]:
    """The value and all that it holds, each once."""
    seen, waiting = set(), [value]
    while waiting:
        current = waiting.pop()
        if id(current) not in seen:
            seen.add(id(current))
            yield current
            waiting.extend(_parts(current) or ())


def is_mutable(value: Any) -> bool:
    if dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen:  # type: ignore[union-attr]
        return False
    return isinstance(value, (list, dict, set)) or is_record(value)


def compares_by_identity(metadata: object) -> bool:
    """Whether the metadata would differ from its own deep copy, which is what torch's guard compares it with."""
    return any(is_record(part) and type(part).__eq__ is object.__eq__ for part in objects_within(metadata))


def snapshot(value: Any, path: tuple[int, ...] = ()) -> Any:
    """Something that equals a later snapshot exactly if the content is then the same."""
    if id(value) in path:
        return path.index(id(value)), "levels down"
    parts = _parts(value)
    if parts is not None:
        return type(value), [snapshot(part, (*path, id(value))) for part in parts]
    if isinstance(value, torch.Tensor):
        return torch.Tensor, id(value)
    return type(value), frozenset(value) if isinstance(value, set) else value
