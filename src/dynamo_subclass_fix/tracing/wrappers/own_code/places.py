"""The places where Python keeps state, each with a way to read it and to put it back."""

from __future__ import annotations

import collections
import ctypes
import functools
import itertools
import operator
import threading
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dynamo_subclass_fix.torch_api.introspection import slots_of, store_attribute, stored_attributes
from dynamo_subclass_fix.tracing.authors import is_library
from dynamo_subclass_fix.tracing.classes import MISSING
from dynamo_subclass_fix.tracing.wrappers.snapshots import LITERALS

CONTAINERS = (dict, list, set, collections.deque)
#: A write through `.data` leaves the version alone, so the bytes of a table up to this size are compared too.
_MOST_COMPARED_BYTES = 1 << 16


class StatePlace:
    """One value that can change."""

    def __init__(self, label: str, read: Callable[[], Any], write: Callable[[Any], object] | None = None) -> None:
        self.label, self.read, self._write = label, read, write
        self.held = read()

    def is_changed(self) -> bool:
        return not _is_same(self.read(), self.held)

    def restore(self) -> None:
        if self._write is not None:
            self._write(self.held)


class Content(StatePlace):
    """All that a container holds, in order."""

    def __init__(self, label: str, container: Any) -> None:
        is_dict = isinstance(container, dict)
        #: Iterating over these shows the container as it is at that time.
        self.views: tuple[Collection[object], ...] = (container, dict.values(container)) if is_dict else (container,)
        super().__init__(label, functools.partial(_joined, self.views), functools.partial(_refill, container))

    def is_changed(self) -> bool:
        now = self.read()
        return len(now) != len(self.held) or not all(map(_is_same, now, self.held))


def _is_same(first: object, second: object) -> bool:
    return first is second or (type(first) is type(second) and type(first) in LITERALS and first == second)


def _joined(views: Iterable[Iterable[object]]) -> list[object]:
    return list(itertools.chain(*views))


def _refill(container: Any, held: list[object]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(held, held[len(held) // 2 :]):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(held)


class Absence(StatePlace):
    """That a mapping has none of some keys. While its length is the same, it is taken to have gained none."""

    def __init__(self, label: str, mapping: Mapping[str, object], keys: frozenset[str]) -> None:
        self.mapping = mapping
        super().__init__(label, functools.partial(mapping.keys().isdisjoint, keys))


def unless_changed(places: Collection[StatePlace]) -> Callable[[], bool]:
    """A test for each call of a graph. While every object is the same, it runs little Python for each place."""
    reads = [place.read for place in places if not isinstance(place, (Content, Absence))]
    views = [view for place in places if isinstance(place, Content) for view in place.views]
    sized = [*views, *(place.mapping for place in places if isinstance(place, Absence))]
    known: list[Any] = [None, None]

    def is_unchanged() -> bool:
        now, lengths = [read() for read in reads], list(map(len, sized))
        now.extend(itertools.chain(*views))
        if lengths == known[1] and all(map(operator.is_, now, known[0])):
            return True
        if any(place.is_changed() for place in places):
            return False
        known[:] = now, lengths
        return True

    return is_unchanged


def digest(label: str, describe: Callable[[], object]) -> StatePlace:
    """For state that is known by a description of it, which is made anew at each reading."""
    first = describe()
    return StatePlace(label, lambda: describe() == first)


def tensor_state(tensor: Tensor) -> object:
    with torch._C.DisableTorchFunction():
        memory = tensor.untyped_storage()
        is_small = tensor.is_cpu and memory.nbytes() <= _MOST_COMPARED_BYTES
        values = ctypes.string_at(memory.data_ptr(), memory.nbytes()) if is_small else None
        return tensor.data_ptr(), tensor.shape, tensor.requires_grad, tensor.is_inference() or tensor._version, values


class Namespace(NamedTuple):
    """Values under names, of which only those matter that some code has used."""

    label: str
    owner: object
    fetch: Callable[[], Mapping[str, Any]]
    #: None if `fetch` gives another mapping each time.
    live: Mapping[str, Any] | None
    store: Callable[[str, Any], object]

    def place(self, name: str) -> StatePlace:
        read = functools.partial(self._get if self.live is None else self.live.get, name, MISSING)
        return StatePlace(f"{self.label}.{name}".lstrip("."), read, functools.partial(self.store, name))

    def absence_of(self, names: frozenset[str]) -> StatePlace:
        if self.live is None:
            return StatePlace(self.label, lambda: names.isdisjoint(self.fetch()))
        return Absence(self.label, self.live, names)

    def size(self) -> StatePlace:
        return StatePlace(self.label, lambda: len(self.fetch()))

    def _get(self, name: str, default: object) -> object:
        return self.fetch().get(name, default)


def entries_of(label: str, mapping: dict[str, Any], owner: object = None) -> Namespace:
    def store(name: str, value: object) -> None:
        if value is MISSING:
            del mapping[name]
        else:
            mapping[name] = value

    return Namespace(label, mapping if owner is None else owner, lambda: mapping, mapping, store)


def attributes_of(owner: Any) -> Namespace | None:
    kind = type(owner)
    if issubclass(kind, type):
        members = vars(owner)
        return Namespace(owner.__name__, owner, lambda: members, members, functools.partial(_store_member, owner))
    if issubclass(kind, threading.local):  # Each thread has a `__dict__` of its own.
        return Namespace(
            kind.__name__, owner, lambda: vars(owner), None, lambda *item: entries_of("", vars(owner)).store(*item)
        )
    if slots_of(kind) and not is_library(kind.__module__):
        return Namespace(kind.__name__, owner, lambda: stored_attributes(owner), None, functools.partial(_store, owner))
    if not kind.__dictoffset__:
        return None
    entries = object.__getattribute__(owner, "__dict__")
    return entries_of(owner.__name__ if issubclass(kind, types.ModuleType) else kind.__name__, entries, owner)


def _store_member(cls: type, name: str, value: object) -> None:
    if value is MISSING:
        type.__delattr__(cls, name)
    else:
        type.__setattr__(cls, name, value)


def _store(owner: object, name: str, value: object) -> None:
    if value is MISSING:
        object.__delattr__(owner, name)
    else:
        store_attribute(owner, name, value)


def cell_place(name: str, cell: types.CellType) -> StatePlace:
    def read() -> object:
        try:
            return cell.cell_contents
        except ValueError:  # The variable is not bound yet.
            return MISSING

    def write(value: object) -> None:
        if value is MISSING:
            del cell.cell_contents
        else:
            cell.cell_contents = value

    return StatePlace(name, read, write)


def entries_stay(cache: dict[object, object]) -> StatePlace:
    keys, values = list(cache), list(cache.values())
    return StatePlace("a cache", lambda: all(map(operator.is_, map(cache.get, keys), values)))
