"""The names in code that we do not trace, which tell what it may ask of an instance."""

from __future__ import annotations

import dis
import functools
import inspect
import types
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from dynamo_subclass_fix.torch_api.introspection import code_objects
from dynamo_subclass_fix.tracing.classes import own_names

#: Stands among the names for any use of an operator.
OPERATOR = "an operator"
_OPERATOR_OPCODES = ("BINARY_", "INPLACE_", "UNARY_", "COMPARE_OP", "STORE_SUBSCR", "GET_ITER")
ASKS_FOR_ATTRIBUTES = frozenset(("__dict__", "vars", "dir"))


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


def names_and_texts(functions: list[types.FunctionType]) -> set[str]:
    """A text may be a name too, as in `getattr(x, "scale")`."""
    constants = (text for each in functions for code in code_objects(each.__code__) for text in code.co_consts)
    return {text for text in constants if isinstance(text, str)}.union(*map(names_used, functions))


def names_of_class(cls: type) -> set[str]:
    """Those by which code could tell an instance of the class from a plain tensor."""
    bases = (base.__name__ for base in cls.__mro__ if base not in Tensor.__mro__)
    return {*own_names(cls), *bases, *ASKS_FOR_ATTRIBUTES, "__class__", "type"}
