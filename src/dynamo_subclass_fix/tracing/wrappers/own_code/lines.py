"""What each line of a function names, and what among that is volatile."""

from __future__ import annotations

import collections
import dataclasses
import dis
import functools
import io
import itertools
import os
import random
import sys
import types
from collections.abc import Sequence

_LOOKS_UP_ANY_NAME = frozenset(("getattr", "hasattr", "setattr", "vars", "globals", "__dict__", "attrgetter"))
_VOLATILE_MODULES = (
    "random",
    "numpy.random",
    "secrets",
    "uuid",
    "time",
    "datetime",
    "pdb",
    "subprocess",
    "socket",
    "pathlib",
)
_VOLATILE_FUNCTIONS = {id(function) for function in (print, input, open, breakpoint, os.urandom, os.write, os.read)}


def is_volatile_module(name: object) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in _VOLATILE_MODULES)


def is_volatile(value: object) -> bool:
    """Whether using it has an effect, or gives an answer, that no guard could follow."""
    kind = type(value)
    if kind is types.ModuleType:
        return is_volatile_module(vars(value).get("__name__"))
    if kind in (types.BuiltinFunctionType, types.FunctionType, type):
        return id(value) in _VOLATILE_FUNCTIONS or is_volatile_module(value.__module__)
    is_stream = issubclass(kind, (io.IOBase, random.Random)) or hasattr(kind, "__next__")
    return (
        is_stream
        or value is sys.stdout
        or value is sys.stderr
        or str(kind.__module__).startswith(("numpy.random", "pathlib"))
    )


@dataclasses.dataclass
class Line:
    globals: set[str] = dataclasses.field(default_factory=set)
    locals: set[str] = dataclasses.field(default_factory=set)
    #: Those of attributes and of closures' variables, and any text.
    names: set[str] = dataclasses.field(default_factory=set)
    #: Each as it is written, with a dot for each level of a relative import.
    imports: list[str] = dataclasses.field(default_factory=list)

    #: The names whose values the line uses otherwise than to read an item under a constant key.
    whole: set[str] = dataclasses.field(default_factory=set)
    looks_up_any_name: bool = False
    #: The name that each instruction has, by its offset.
    by_offset: dict[int, str] = dataclasses.field(default_factory=dict)


def _is_text(step: dis.Instruction) -> bool:
    return step.opname == "LOAD_CONST" and type(step.argval) is str


def _reads_one_item(following: Sequence[dis.Instruction]) -> bool:
    """Whether these instructions go on with `["key"]` or `.get("key")`."""
    if len(following) < 3:
        return False
    first, second = following[:2]
    if first.opname in ("LOAD_METHOD", "LOAD_ATTR") and first.argval == "get":
        return _is_text(second) and _ends_with_plain_arguments(following[2:])
    return _is_text(first) and second.opname == "BINARY_SUBSCR"


def _ends_with_plain_arguments(following: Sequence[dis.Instruction]) -> bool:
    rest = itertools.dropwhile(lambda step: step.opname.startswith("LOAD_"), following)
    return "CALL" in next((step.opname for step in rest), "")


def _names_one_attribute(following: Sequence[dis.Instruction]) -> bool:
    """Whether these instructions, after `getattr`, go on with `(a.b, "name", default)`."""
    rest = list(itertools.dropwhile(lambda step: step.opname == "LOAD_ATTR", following[1:]))
    return bool(rest) and _is_text(rest[0]) and _ends_with_plain_arguments(rest[1:])


@functools.lru_cache(maxsize=4096)
def lines_of(code: types.CodeType, _file: str) -> dict[int | None, Line]:
    """Code objects of different files may be equal."""
    lines: dict[int | None, Line] = collections.defaultdict(Line)
    starts, number = dict(dis.findlinestarts(code)), None
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG" or step.offset in starts]
    for position, step in enumerate(steps):
        number = starts.get(step.offset, number)
        line = lines[number]
        values = step.argval if isinstance(step.argval, (tuple, frozenset)) else (step.argval,)
        names, following = {value for value in values if isinstance(value, str)}, steps[position + 1 : position + 16]
        if not (step.opname.startswith("LOAD_") and _reads_one_item(following)):
            line.whole |= names
        if not _LOOKS_UP_ANY_NAME.isdisjoint(names) and not _is_text(step):
            line.looks_up_any_name |= not (step.argval in ("getattr", "hasattr") and _names_one_attribute(following))
        line.by_offset.update({step.offset: step.argval} if type(step.argval) is str else {})
        if step.opname == "IMPORT_NAME":
            line.imports.append("." * steps[position - 2].argval + step.argval)
        elif step.opname.endswith(("_GLOBAL", "LOAD_NAME")):
            line.globals |= names
        elif "_FAST" in step.opname:
            line.locals |= names
        else:
            line.names |= names
            line.locals |= names if step.opname.endswith("_DEREF") else set()
    return lines
