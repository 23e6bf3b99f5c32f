"""Comparing metadata by content, whether or not its classes define `__eq__`."""

from __future__ import annotations

import array
import collections
import copy
import dataclasses
import enum
import types
from collections.abc import Collection, Container, Iterator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from dynamo_subclass_fix.torch_api.introspection import equals_its_copy, stored_attributes

LITERALS = frozenset((int, float, bool, str, bytes, type(None)))
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_MOST_PARTS_FOR_TORCH = 64
_ATOMS = (type, enum.Enum, types.FunctionType, types.ModuleType, torch.Tensor, torch.nn.Module, *_SYMBOLS)


def is_record(value: object) -> bool:
    """Whether the value is an ordinary object, whose state is its `__dict__` and its slots."""
    kind = type(value)
    has_fields = kind.__dictoffset__ != 0 or bool(getattr(kind, "__slots__", ()))
    is_pure_python = kind.__new__ in (object.__new__, types.SimpleNamespace.__new__)
    return has_fields and is_pure_python and not issubclass(kind, _ATOMS)


def has_buffer(value: object) -> bool:
    is_array = type(value).__module__ == "numpy" and hasattr(value, "tobytes")
    return is_array or isinstance(value, (bytearray, array.array))


def is_compared_by_content(value: object) -> bool:
    """Any other object only equals itself, whatever becomes of it."""
    return isinstance(value, (list, tuple, dict, set, collections.deque)) or is_record(value) or has_buffer(value)


def parts_of(value: object, names: Collection[str] | None = None) -> list[object] | None:
    """Of an ordinary object, only the attributes of the given names."""
    if type(value) in LITERALS:
        return None
    if is_record(value):
        return [part for item in stored_attributes(value).items() if names is None or item[0] in names for part in item]
    if not isinstance(value, (list, tuple, dict, collections.deque)):
        return None
    items = [part for item in value.items() for part in item] if isinstance(value, dict) else list(value)
    return [*items, vars(value)] if type(value).__dictoffset__ and vars(value) else items


def objects_within(value: object, passing: Container[int] = ()) -> Iterator[object]:
    """The value and all that it holds apart from literals, each once. Objects with the given ids are not opened."""
    seen, waiting = set(), [value]
    while waiting:
        current = waiting.pop()
        if id(current) not in seen:
            seen.add(id(current))
            yield current
            parts = None if id(current) in passing else parts_of(current)
            waiting.extend(part for part in parts or () if type(part) not in LITERALS)


def without_symbols(value: object) -> object:
    """A copy with numbers for its symbols, which installs guards on them. The value itself if it holds none."""
    atoms = [part for part in objects_within(value) if parts_of(part) is None]
    numbers = {id(atom): guard_scalar(atom) for atom in atoms if isinstance(atom, _SYMBOLS) and atom.node.has_hint()}
    return copy.deepcopy(value, {**{id(atom): atom for atom in atoms}, **numbers}) if numbers else value


def is_mutable(value: object) -> bool:
    if dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen:  # type: ignore[union-attr]
        return False
    return isinstance(value, (list, dict, set, collections.deque)) or is_record(value) or has_buffer(value)


def defeats_comparison(metadata: object) -> bool:
    """Whether torch's guard, which compares it with its own deep copy, would fail or take long."""
    size = 0
    for part in objects_within(metadata):
        size += len(parts_of(part) or ())
        if size > _MOST_PARTS_FOR_TORCH or (is_record(part) and type(part).__eq__ is object.__eq__):
            return True
    return not equals_its_copy(metadata)


def has_partial_eq(metadata: object) -> bool:
    """Whether `==` may pass over something that it holds."""
    return any(is_record(part) and not _compares_all(part) for part in objects_within(metadata))


def _compares_all(record: Any) -> bool:
    if not dataclasses.is_dataclass(record):
        return type(record) is types.SimpleNamespace
    is_generated = getattr(getattr(type(record).__eq__, "__code__", None), "co_filename", None) == "<string>"
    return is_generated and {field.name for field in dataclasses.fields(record) if field.compare} >= {
        *stored_attributes(record)
    }


def snapshot(value: object, names: Collection[str] | None = None) -> list[object]:
    """Something that equals a later snapshot only if the content is then the same: a row for each container."""
    containers: list[tuple[type, list[object]]] = [(list, [value])]
    numbers: dict[int, int] = {}

    def describe(part: object) -> object:
        if id(part) not in numbers:
            parts = parts_of(part, names)
            if parts is None:
                return type(part), content_of(part)
            # Whether two small tuples are one object is an accident.
            if isinstance(part, tuple) and len(parts) <= _MOST_PARTS_FOR_TORCH and all(map(_is_constant, parts)):
                return row(type(part), parts)
            numbers[id(part)] = len(containers)
            containers.append((type(part), parts))
        return numbers[id(part)]

    def row(kind: type, parts: list[object]) -> object:
        kinds = list(map(type, parts))
        return (kind, kinds, parts) if LITERALS.issuperset(kinds) else (kind, list(map(describe, parts)))

    return [row(kind, parts) for kind, parts in containers]  # The list grows as it is read.


def _is_constant(value: object) -> bool:
    return type(value) in LITERALS or isinstance(value, (torch.dtype, torch.device, enum.Enum, type))


def content_of(atom: Any) -> object:
    if isinstance(atom, torch.Tensor):
        return id(atom)
    if has_buffer(atom):
        return (
            getattr(atom, "shape", None),
            getattr(atom, "dtype", None),
            bytes(atom.tobytes() if hasattr(atom, "tobytes") else atom),
        )
    return frozenset(atom) if isinstance(atom, set) else atom
