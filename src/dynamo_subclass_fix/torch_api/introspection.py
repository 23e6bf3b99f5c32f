"""What an object holds and what a function's code names, read without running either. Importing this needs no torch."""

from __future__ import annotations

import contextlib
import copy
import operator
import re
import types
from collections.abc import Callable, Iterator
from typing import Any

#: How the names start that Dynamo leaves in the `__dict__` of a tensor, as `mark_dynamic` and compiling do.
DYNAMO_MARKS = ("_dynamo_", "_has_dynamo_", "_specialize_on")
_RESUME_FUNCTION = re.compile(r"^(?:torch_dynamo_resume_in_)+(.*?)(?:_at_\d+)+$")


def name_as_written(function: str) -> str:
    """Dynamo continues a function after a graph break in a new one, whose name it makes from the first one's."""
    return _RESUME_FUNCTION.sub(r"\1", function)


def code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    """The code, and that of every function, class and comprehension within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_objects(constant)


def slots_of(kind: type) -> dict[str, types.MemberDescriptorType]:
    members = (vars(base).items() for base in kind.__mro__ if "__slots__" in vars(base))
    return {name: raw for items in members for name, raw in items if isinstance(raw, types.MemberDescriptorType)}


def stored_attributes(value: object) -> dict[str, Any]:
    """What the object holds in its `__dict__` and its slots."""
    fields = dict(vars(value)) if type(value).__dictoffset__ else {}
    for name, slot in slots_of(type(value)).items():
        with contextlib.suppress(AttributeError):  # an empty slot
            fields[name] = slot.__get__(value)
    return fields


def store_attribute(target: object, name: str, value: object) -> None:
    if name in (slots := slots_of(type(target))):
        slots[name].__set__(target, value)
    else:
        vars(target)[name] = value


def equals_its_copy(value: object, is_equal: Callable[[Any, Any], object] = operator.eq) -> bool:
    """Whether Dynamo could guard on the value, for which it keeps a deep copy and compares that with `==`."""
    try:
        return bool(is_equal(copy.deepcopy(value), value))
    except Exception:  # noqa: BLE001 - it holds itself, a lock or an array, and the guard would raise the same
        return False


def subclasses_of(cls: Any) -> Iterator[Any]:
    for child in cls.__subclasses__():
        yield child
        yield from subclasses_of(child)
