"""Comparing metadata by content, whether or not its classes define `__eq__`."""

from __future__ import annotations

import copy
import dataclasses
import enum
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from dynamo_subclass_fix.torch_api.introspection import equals_its_copy, stored_attributes

_LITERALS = frozenset((int, float, bool, str, bytes, type(None)))
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_ATOMS = (type, enum.Enum, types.FunctionType, types.ModuleType, torch.Tensor, torch.nn.Module, *_SYMBOLS)


def is_record(value: object) -> bool:
    """Whether the value is an ordinary object, whose state is its `__dict__` and its slots."""
    kind = type(value)
    has_fields = kind.__dictoffset__ != 0 or bool(getattr(kind, "__slots__", ()))
    return has_fields and not issubclass(kind, _ATOMS) and kind.__new__ is object.__new__


def _parts(value: object) -> list[object] | None:
    if type(value) in _LITERALS:
        return None
    if isinstance(value, (list, tuple)):
        return list(value)
    if isinstance(value, dict) or is_record(value):
        fields = value if isinstance(value, dict) else stored_attributes(value)
        return [part for item in fields.items() for part in item]
    return None


def objects_within(value: object) -> Iterator[object]:
    """The value and all that it holds apart from literals, each once."""
    seen, waiting = set(), [value]
    while waiting:
        current = waiting.pop()
        if id(current) not in seen:
            seen.add(id(current))
            yield current
            waiting.extend(part for part in _parts(current) or () if type(part) not in _LITERALS)


def without_symbols(value: object) -> object:
    """A copy with numbers for its symbols, which installs guards on them. The value itself if it holds none."""
    atoms = [part for part in objects_within(value) if _parts(part) is None]
    numbers = {id(atom): guard_scalar(atom) for atom in atoms if isinstance(atom, _SYMBOLS) and atom.node.has_hint()}
    return copy.deepcopy(value, {**{id(atom): atom for atom in atoms}, **numbers}) if numbers else value


def is_mutable(value: object) -> bool:
    if dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen:  # type: ignore[union-attr]
        return False
    return isinstance(value, (list, dict, set)) or is_record(value)


def defeats_comparison(metadata: object) -> bool:
    """Whether the metadata would fail torch's guard, which compares it with its own deep copy."""
    has_no_eq = any(is_record(part) and type(part).__eq__ is object.__eq__ for part in objects_within(metadata))
    return has_no_eq or not equals_its_copy(metadata)


def snapshot(value: object) -> list[list[object]]:
    """Something that equals a later snapshot only if the content is then the same: a row for each container."""
    containers: list[tuple[type, list[object]]] = [(list, [value])]
    numbers: dict[int, int] = {}

    def describe(part: object) -> object:
        if id(part) not in numbers:
            parts = _parts(part)
            if parts is None:
                return type(part), _content(part)
            numbers[id(part)] = len(containers)
            containers.append((type(part), parts))
        return numbers[id(part)]

    return [[kind, *map(describe, parts)] for kind, parts in containers]  # The list grows as it is read.


def _content(atom: Any) -> object:
    if isinstance(atom, torch.Tensor):
        return id(atom)
    if type(atom).__module__ == "numpy" and hasattr(atom, "tobytes"):
        return atom.shape, atom.dtype, atom.tobytes()
    return frozenset(atom) if isinstance(atom, set) else atom
