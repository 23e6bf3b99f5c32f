"""The state that a wrapper's code can reach by the names that it has used.

Each line is shown here just before it first runs, so a place is copied before the code can write to it. A name is
looked up in every object that is reached, since the line does not tell whose attribute it is.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import dataclasses
import dis
import functools
import gc
import importlib
import operator
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from dynamo_subclass_fix.torch_api.introspection import code_objects
from dynamo_subclass_fix.tracing.authors import HOLDERS, MEMOISED, is_library
from dynamo_subclass_fix.tracing.classes import MISSING
from dynamo_subclass_fix.tracing.wrappers.own_code import places
from dynamo_subclass_fix.tracing.wrappers.own_code.lines import Line, is_volatile, is_volatile_module, lines_of
from dynamo_subclass_fix.tracing.wrappers.own_code.places import CONTAINERS, Content, Namespace, StatePlace
from dynamo_subclass_fix.tracing.wrappers.snapshots import LITERALS, content_of, has_buffer, is_compared_by_content

#: Torch and Python call the first of these unnamed. The standard library's own containers keep their items in the rest.
_ALWAYS_USED = ("__torch_dispatch__", "__torch_function__", "__new__", "__init__", "__getattr__", "data", "maps")


class Footprint:
    """A place that is only watched belongs to a wrapper's metadata, which has a guard of its own."""

    def __init__(self) -> None:
        self.names: set[str] = set(_ALWAYS_USED)
        #: What was reached and cannot be guarded, by the last name on the way to it.
        self.volatile: dict[str, str] = {}
        #: By id, the dicts that were only read under constant keys. Their other items are free to change.
        self.keyed: dict[int, object] = {}
        #: Torch's own settings are guarded too, except where the backend has changed them for a while.
        self.guards_settings = True
        self._whole: set[str] = set(_ALWAYS_USED)
        self._keyed_by_name: dict[str, list[tuple[object, bool, str]]] = collections.defaultdict(list)
        self._caches: list[dict[object, object]] = []
        #: The code of each function whose results a cache keeps.
        self.memoised: set[types.CodeType] = set()
        #: By id, each object that was reached, and whether it is guarded.
        self.reached: dict[int, tuple[object, bool]] = {}
        #: The real tensors that operators were given, by id.
        self.tensors: dict[int, Tensor] = {}
        #: The ids of the objects in which a name may be looked up that is computed.
        self.open: set[int] = set()
        #: The variables of modules and of closures that were used.
        self.variables: set[str] = set()
        self._places: dict[Hashable, StatePlace] = {}
        self._guarded: set[Hashable] = set()
        self._namespaces: list[tuple[Namespace, bool, set[str]]] = []
        self._library_modules: list[types.ModuleType] = []
        self._cells: dict[str, list[types.CellType]] = collections.defaultdict(list)
        self._not_yet_run: dict[int, list[types.FunctionType]] = collections.defaultdict(list)
        self._run: dict[int, types.CodeType] = {}
        self._nested: set[int] = set()
        self._waiting: list[tuple[object, bool, str]] = []

    def has_run(self, code: types.CodeType) -> bool:
        return id(code) in self._run

    def knows(self, code: types.CodeType) -> bool:
        """Whether it is that of a function which was reached, or lies within one that has run."""
        return id(code) in self._nested or id(code) in self._not_yet_run

    def enter(self, code: types.CodeType) -> None:
        if id(code) in self._run:
            return
        self.use_names([code.co_name])
        functions, self._run[id(code)] = self._not_yet_run.pop(id(code), []), code
        if not functions and id(code) not in self._nested and set(code.co_freevars) - {"__class__"}:
            # It was called through something that cannot be looked into, and a frame does not show its closure.
            functions = [owner for owner in gc.get_referrers(code) if isinstance(owner, types.FunctionType)]
        self._nested.update(map(id, code_objects(code)))
        for function in functions:
            self._open(function)
        self._settle()

    def use_line(self, line: Line, scope: dict[str, Any]) -> None:
        self.variables |= line.globals
        self._use_whole(line.whole)
        for name in line.globals:
            self._bind(places.entries_of("", scope), name, is_guarded=True)
            if name not in scope:
                builtins = scope.get("__builtins__", {})
                self._check((builtins if isinstance(builtins, dict) else vars(builtins)).get(name), name)
        for name in line.imports:
            with contextlib.suppress(ImportError):  # The line is about to raise the same.
                self._waiting.append((importlib.import_module(name, scope.get("__package__")), True, name))
        self.use_names(line.names, whole=())

    def _use_whole(self, names: Iterable[str]) -> None:
        for name in set(names) - self._whole:
            self._whole.add(name)
            self._waiting += self._keyed_by_name.pop(name, ())

    def _follow(self, name: str, value: object, is_guarded: bool, label: str) -> None:
        if type(value) is not dict or name in self._whole:
            self._waiting.append((value, is_guarded, label))
            return
        self._keyed_by_name[name].append((value, is_guarded, label))
        if id(value) not in self.keyed:
            self.keyed[id(value)] = value
            self._watch(places.entries_of(label, value), is_guarded)

    def read_ahead(self, function: object) -> None:
        """For code that is not run while compiling: take every line of it, and of the user's code that it names."""
        self.reach(function)
        package = str(getattr(function, "__module__", "")).partition(".")[0]

        def is_followed(reached: types.FunctionType) -> bool:
            is_installed = "-packages" in reached.__code__.co_filename
            return not is_installed or str(_module_of(reached)).partition(".")[0] == package

        while waiting := [each[0] for each in self._not_yet_run.values() if is_followed(each[0])]:
            for reached in waiting:
                self.enter(reached.__code__)
                for code in code_objects(reached.__code__):
                    for line in lines_of(code, code.co_filename).values():
                        self.use_line(dataclasses.replace(line, imports=[]), reached.__globals__)
        for module in [value for value, _ in self.reached.values() if isinstance(value, torch.nn.Module)]:
            self.reach((*module.parameters(), *module.buffers()))  # Torch's own code reads these when it is called.

    def has_raise(self) -> bool:
        return any(step.opname == "RAISE_VARARGS" for code in self._run.values() for step in dis.get_instructions(code))

    def all_places(self) -> Iterable[tuple[Hashable, StatePlace]]:
        """A container's and a cell's key is its id."""
        return self._places.items()

    def use_any_name_of(self, values: list[object], steps: Iterable[str]) -> None:
        """For `getattr` and its kin, on these values or on what their attributes of the given names hold."""
        names = {value for value in values if type(value) is str}
        for value in values:
            for owner in (value, *(self._attributes(value).get(step) for step in steps)):
                self.open.update([] if isinstance(owner, (type, Tensor)) else [id(owner)])
                classes = (owner if isinstance(owner, type) else type(owner)).__mro__
                for holder in (owner, *classes):
                    names.update(name for name in self._attributes(holder) if not str(name).startswith("__"))
        self.use_names(names)

    @staticmethod
    def _attributes(owner: object) -> Any:
        is_foreign = isinstance(owner, (type, types.ModuleType)) and is_library(_module_of(owner))
        namespace = None if is_foreign or _is_plain_fake(owner) else places.attributes_of(owner)
        return {} if namespace is None else namespace.fetch()

    def use_names(self, names: Collection[str], whole: Iterable[str] | None = None) -> None:
        self._use_whole(names if whole is None else whole)
        if new := set(names) - self.names:
            self.names |= new
            for namespace, is_guarded, _ in self._namespaces:
                self._look_up(namespace, new, is_guarded)
            for module in self._library_modules:
                self._look_through(module, new)
            for name in new & self._cells.keys():
                self._bind_cells(name)
        self._settle()

    def reach(self, value: object, is_guarded: bool = True) -> None:
        self._waiting.append((value, is_guarded, type(value).__name__))
        self._settle()

    def add(self, key: Hashable, make: Callable[[], StatePlace], is_guarded: bool = True) -> StatePlace:
        if key not in self._places:
            self._places[key] = make()
        if is_guarded:
            self._guarded.add(key)
        return self._places[key]

    def use_tensor(self, tensor: Tensor) -> None:
        self.tensors[id(tensor)] = tensor
        self.add(id(tensor), lambda: places.digest("a tensor", functools.partial(places.tensor_state, tensor)))

    def changes(self) -> list[StatePlace]:
        for namespace, is_guarded, first_names in self._namespaces:
            for name in (namespace.fetch().keys() - first_names) & self.names:
                first_names.add(name)
                place = self.add((id(namespace.owner), name), functools.partial(namespace.place, name), is_guarded)
                place.held = (
                    place.held if isinstance(place.held, types.ModuleType) else MISSING
                )  # An import is no write.
        return [place for place in self._places.values() if place.is_changed()]

    def undo(self) -> None:
        for place in self.changes():
            place.restore()

    def guard(self) -> Callable[[], bool]:
        """Whether all is still as it was. It holds on to nothing that is only watched."""
        absences = [
            namespace.size()
            if id(namespace.owner) in self.open
            else namespace.absence_of(frozenset(self.names - namespace.fetch().keys()))
            for namespace, is_guarded, _ in self._namespaces
            if is_guarded
        ]
        kept = map(places.entries_stay, self._caches)  # A cache may gain entries, but not be cleared.
        return places.unless_changed([*(self._places[key] for key in self._guarded), *absences, *kept])

    def _bind(self, namespace: Namespace, name: str, is_guarded: bool) -> None:
        place = self.add((id(namespace.owner), name), functools.partial(namespace.place, name), is_guarded)
        self._follow(name, place.held, is_guarded, place.label)

    def _look_up(self, namespace: Namespace, names: set[str], is_guarded: bool) -> None:
        for name in namespace.fetch().keys() & names:
            self._bind(namespace, name, is_guarded)

    def _look_through(self, module: types.ModuleType, names: set[str]) -> None:
        title = module.__name__
        has_settings = title.startswith("torch.backends.") or (title.startswith("torch.") and title.endswith(".config"))
        for name in names:
            label, member = f"{title}.{name}", vars(module).get(name)
            if is_volatile_module(label) and not is_volatile_module(title):
                self.volatile[name] = label
            elif isinstance(member, types.ModuleType):
                self._waiting += [(member, True, label)] if label.startswith("torch.") else []
            elif title in ("sys", "os"):
                self._check(member, label)
            elif (
                has_settings
                and self.guards_settings
                and name[:1] != "_"
                and type(getattr(module, name, ())) in LITERALS
            ):
                self.add(label, functools.partial(StatePlace, label, functools.partial(getattr, module, name)))

    def _check(self, value: object, label: str) -> None:
        if is_volatile(value):
            self.volatile[label.rpartition(".")[2]] = label

    def _open(self, function: types.FunctionType) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            self._cells[name].append(cell)
            if name in self.names:
                self._bind_cells(name)
        self._waiting.append(((function.__defaults__, function.__kwdefaults__), True, function.__name__))

    def _bind_cells(self, name: str) -> None:
        self.variables.add(name)
        for cell in self._cells.pop(name):
            self.reached[id(cell)] = cell, True
            self._follow(name, self.add(id(cell), functools.partial(places.cell_place, name, cell)).held, True, name)

    def _settle(self) -> None:
        while self._waiting:
            value, is_guarded, label = self._waiting.pop()
            if type(value) in LITERALS or value is MISSING or _is_plain_fake(value):
                continue
            is_guarded = (
                not is_fake(value) if isinstance(value, Tensor) else is_guarded or not is_compared_by_content(value)
            )
            if id(value) not in self.reached or is_guarded > self.reached[id(value)][1]:
                self.reached[id(value)] = value, is_guarded
                self._check(value, label)
                self._waiting += [(part, is_guarded, label) for part in self._visit(value, is_guarded, label)]

    def _visit(self, value: Any, is_guarded: bool, label: str) -> Iterable[object]:
        """Note the places in one object, and return what else it leads to."""
        kind = type(value)
        if kind in HOLDERS:
            if kind is MEMOISED and hasattr(value.__wrapped__, "__code__"):
                self.memoised.add(value.__wrapped__.__code__)
                self._caches += [
                    part for part in gc.get_referents(value) if type(part) is dict and part is not vars(value)
                ]
            return [getattr(value, name) for name in HOLDERS[kind]]
        if issubclass(kind, (type, types.ModuleType, types.FunctionType)) and is_library(_module_of(value)):
            if issubclass(kind, types.ModuleType):
                self._library_modules.append(value)
                self._look_through(value, self.names)
            return [vars(value).get("__wrapped__"), vars(value).get("registry")]  # as of `singledispatch`
        if kind is operator.attrgetter:
            self.use_names([step for path in value.__reduce__()[1] for step in path.split(".")])
        is_torchs = str(kind.__module__).partition(".")[0] in ("torch", "sympy")
        if is_torchs and not issubclass(kind, (type, Tensor, torch.nn.Module, *CONTAINERS)):
            return ()
        if (namespace := places.attributes_of(value)) is not None and (kind is not types.FunctionType or vars(value)):
            self._watch(namespace, is_guarded)
        return [kind, *self._parts(value, is_guarded, label)]

    def _watch(self, namespace: Namespace, is_guarded: bool) -> None:
        self._namespaces.append((namespace, is_guarded, set(namespace.fetch())))
        self._look_up(namespace, self.names, is_guarded)

    def _parts(self, value: Any, is_guarded: bool, label: str) -> Iterable[object]:
        kind = type(value)
        if issubclass(kind, type):
            self.use_names(getattr(value, "_read_by_base_class", ()) if issubclass(value, Tensor) else ())
            return value.__mro__[1:]
        if kind is types.FunctionType:
            if id(value.__code__) in self._run:
                self._open(value)
            else:
                self._not_yet_run[id(value.__code__)].append(value)
            return [vars(value).get("__wrapped__")]
        if issubclass(kind, CONTAINERS):
            return self.add(id(value), lambda: Content(label, value), is_guarded).held
        if issubclass(kind, (tuple, frozenset)):
            return value
        if issubclass(kind, torch.nn.Module):
            for table in ("_parameters", "_buffers", "_modules"):
                self._watch(places.entries_of(kind.__name__, vars(value)[table]), True)
        elif issubclass(kind, contextvars.ContextVar):
            return [self.add(id(value), lambda: StatePlace(label, functools.partial(value.get, MISSING))).held]
        elif issubclass(kind, (weakref.ref, types.MappingProxyType)):
            return [value()] if callable(value) else gc.get_referents(value)
        elif has_buffer(value):
            self.add(id(value), lambda: places.digest(label, functools.partial(content_of, value)), is_guarded)
        return ()


def _module_of(value: Any) -> object:
    if isinstance(value, types.FunctionType):  # `functools.wraps` lends a function another's `__module__`.
        return value.__globals__.get("__name__")
    return vars(value).get("__name__") if isinstance(value, types.ModuleType) else value.__module__


def _is_plain_fake(value: object) -> bool:
    return issubclass(type(value), Tensor) and is_library(type(value).__module__) and is_fake(value)
