"""The names in code that we do not trace, which tell what it may ask of an instance."""

from __future__ import annotations

import collections
import dis
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch._dynamo.output_graph import OutputGraph
from torch.utils.weak import WeakIdKeyDictionary

from dynamo_subclass_fix.torch_api.compilation import Note
from dynamo_subclass_fix.torch_api.introspection import code_objects
from dynamo_subclass_fix.tracing.authors import HOLDERS, is_library
from dynamo_subclass_fix.tracing.classes import own_names

#: Stands among the names for any use of an operator.
OPERATOR = "an operator"
_OPERATOR_OPCODES = ("BINARY_", "INPLACE_", "UNARY_", "COMPARE_OP", "STORE_SUBSCR", "GET_ITER")
#: Stands among the mentions for any assignment that may outlast the call.
A_STORE = "a store"
#: Stands among the mentions for a table with tensors as keys too.
IDENTITY = "id"
_MOST_ITEMS = 256
ASKS_FOR_ATTRIBUTES = frozenset(("__dict__", "vars", "dir"))
_ASKS_FOR_ANYTHING = ASKS_FOR_ATTRIBUTES | {"__class__", "type"}


@functools.lru_cache(maxsize=512)
def names_used(function: types.FunctionType) -> frozenset[str]:
    """The names in the function's code and in that of the functions of its module which it calls."""
    names: set[str] = set()
    seen, waiting = {function}, [function]
    while waiting:
        current = waiting.pop()
        own = _names_in(current.__code__)
        names |= own
        called = [current.__globals__.get(name) for name in own]
        called += [cell.cell_contents for cell in current.__closure__ or () if cell != types.CellType()]
        for other in called:
            if isinstance(other, types.FunctionType) and other not in seen and other.__module__ == function.__module__:
                seen.add(other)
                waiting.append(other)
    return frozenset(names)


def _names_in(code: types.CodeType) -> set[str]:
    names = {name for part in code_objects(code) for name in part.co_names}
    opcodes = (step.opname for part in code_objects(code) for step in dis.get_instructions(part))
    has_operator = "len" in names or any(name.startswith(_OPERATOR_OPCODES) for name in opcodes)
    return names | {OPERATOR} if has_operator else names


def functions_among(candidates: Iterable[Any]) -> list[types.FunctionType]:
    return [function for function in map(inspect.unwrap, candidates) if isinstance(function, types.FunctionType)]


class _Reach:
    """Follows names from some callables to all the program's code that they may run.

    A name is looked up in every object that is reached, since the code does not tell whose attribute it is.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        self.mentions: set[str] = set()
        self._names, self._holders = {"__call__", "__init__", "__wrapped__"}, list[object]()
        self._waiting, seen = list(roots), dict[int, object]()
        self._packages = {str(getattr(root, "__module__", "")).partition(".")[0] for root in self._waiting}
        while self._waiting:
            if id(value := self._waiting.pop()) not in seen:
                seen[id(value)] = value
                self._visit(value)

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if kind is types.FunctionType:
            self._read(value)
        elif kind in HOLDERS:
            self._waiting += [getattr(value, name) for name in HOLDERS[kind]]
        elif kind in (tuple, list, set, frozenset, dict):  # A longer one holds data, and no table of functions.
            self._waiting += itertools.islice(value.values() if kind is dict else value, _MOST_ITEMS)
            self._note_keys(() if kind in (tuple, list) else value)
        elif kind in (WeakIdKeyDictionary, collections.defaultdict, collections.OrderedDict):
            self._note_keys(value)
        elif kind is str:
            self.mentions.add(value)
        elif issubclass(kind, type) and issubclass(value, Tensor):
            self.mentions.add(value.__name__)
        elif not issubclass(kind, Tensor) and not _is_of_a_library(value):
            self._holders.append(value)
            self._look_up([value], self._names)

    def _note_keys(self, table: Iterable[object]) -> None:
        if any(issubclass(type(key), Tensor) for key in itertools.islice(table, _MOST_ITEMS)):
            self.mentions.add(IDENTITY)

    def _read(self, function: types.FunctionType) -> None:
        self._waiting += [vars(function).get("__wrapped__")]
        if is_library(function.__globals__.get("__name__")):
            return
        codes = list(code_objects(function.__code__))
        names = {name for code in codes for name in code.co_names}
        texts = {text for code in codes for text in code.co_consts if isinstance(text, str)}
        mentions = texts.union(*map(_mentions_in, codes))
        # Any large package asks for the type of something or other.
        package = str(function.__globals__.get("__name__")).partition(".")[0]
        is_foreign = package not in self._packages and "-packages" in function.__code__.co_filename
        self.mentions |= mentions - _ASKS_FOR_ANYTHING - {IDENTITY} if is_foreign else mentions
        steps = [step for code in codes for step in dis.get_instructions(code)]
        self._waiting += [function.__globals__.get(step.argval) for step in steps if step.opname == "LOAD_GLOBAL"]
        self._waiting += [sys.modules.get(step.argval) for step in steps if step.opname == "IMPORT_NAME"]
        self._waiting += [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
        self._waiting += [function.__defaults__, function.__kwdefaults__]
        self._look_up(self._holders, fresh := (names | texts) - self._names)
        self._names |= fresh

    def _look_up(self, holders: list[object], names: set[str]) -> None:
        found = (inspect.getattr_static(holder, name, None) for holder in holders for name in names)
        self._waiting += [value for value in found if value is not None]


def _is_of_a_library(value: Any) -> bool:
    if isinstance(value, types.ModuleType):
        return is_library(value.__name__)
    owner = value if issubclass(type(value), type) else type(value)
    return is_library(owner.__module__) and owner is not types.SimpleNamespace


def _mentions_in(code: types.CodeType) -> Iterator[str]:
    """Its names, without the attributes of `self` and the like, which is not the instance."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for before, step in zip(steps, steps[1:]):
        receiver = before.argval[-1] if isinstance(before.argval, tuple) and before.argval else before.argval
        is_own = before.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and receiver in ("self", "cls", "ctx")
        if step.opname in ("STORE_SUBSCR", "STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"):
            yield A_STORE
        if step.opname.endswith(("_ATTR", "_METHOD")) and step.opcode in dis.hasname:
            yield from () if is_own or step.argval == "type" else [step.argval]  # `device.type` is not the built-in.
    yield from (step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "IMPORT_FROM"))


_MENTIONS: Note[dict[tuple[int, ...], tuple[object, set[str]]]] = Note("mentions", dict)


def mentions_of(output: OutputGraph, callables: Sequence[object]) -> set[str]:
    """What they, and the code that they call, may ask of an instance. A text counts, as in `getattr(x, "scale")`."""
    known, key = _MENTIONS.of(output), tuple(map(id, callables))
    if key not in known:
        known[key] = (callables, _Reach(callables).mentions)
    return known[key][1]


def passes_an_argument_on(code: types.CodeType) -> bool:
    """Whether it does more with one than return it or use its attributes."""
    parameters = set(code.co_varnames[: code.co_argcount]) - {"self"}
    steps = list(dis.get_instructions(code))
    for step, after in zip(steps, steps[1:]):
        if "LOAD_FAST" in step.opname or step.opname in ("LOAD_DEREF", "LOAD_CLOSURE"):
            *earlier, last = step.argval if isinstance(step.argval, tuple) else [step.argval]
            is_consumed = after.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "RETURN_VALUE")
            if parameters.intersection(earlier) or (last in parameters and not is_consumed):
                return True
    return False


def names_of_class(cls: type) -> set[str]:
    """Those by which code could tell an instance of the class from a plain tensor."""
    bases = (base.__name__ for base in cls.__mro__ if base not in Tensor.__mro__)
    return {*own_names(cls), *bases, *_ASKS_FOR_ANYTHING}
