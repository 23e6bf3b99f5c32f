"""Ordinary objects that Dynamo gets wrong: a setter, a missing attribute, or drawing random numbers."""

from __future__ import annotations

import inspect
import types

from torch._dynamo.variables import (
    DeletedVariable,
    GetAttrVariable,
    NumpyVariable,
    UserDefinedObjectVariable,
    VariableTracker,
)

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.trackers import Original, Translator, call_pinned, const, is_a, known_value, pinned
from dynamo_subclass_fix.tracing.classes import find_in_mro
from dynamo_subclass_fix.tracing.python.objects import is_ordinary_object
from dynamo_subclass_fix.tracing.state import is_ours_to_mend


def assign(
    original: Original,
    owner: UserDefinedObjectVariable,
    tx: Translator,
    name: VariableTracker,
    value: VariableTracker,
    *args: object,
    **kwargs: object,
) -> VariableTracker:
    """Dynamo would keep the value under the descriptor's name, and run the setter only after the graph."""
    is_direct = any((*args, *kwargs.values()))  # The program writes to `__dict__`.
    member = None if is_direct else find_in_mro(owner.python_type(), known_value(name.realize()))
    is_deletion = is_a(value, DeletedVariable)
    function = find_in_mro(type(member), "__delete__" if is_deletion else "__set__")
    if is_property := isinstance(member, property) and type(function) is not types.FunctionType:
        function = getattr(member, "fdel" if is_deletion else "fset")
    if not isinstance(function, (types.FunctionType, type(None))) or not is_ours_to_mend(tx, assign):
        return original(owner, tx, name, value, *args, **kwargs)
    if function is None:
        break_graph(Cause.FAILS_IN_EAGER, f"the property `{known_value(name.realize())}` cannot be changed")
    given = [owner] if is_deletion else [owner, value]
    call_pinned(tx, function, *(given if is_property else [pinned(tx, member), *given]))
    return const(None)


def read_missing(original: Original, owner: UserDefinedObjectVariable, tx: Translator, name: str) -> VariableTracker:
    """Torch 2.4 puts off reading an attribute that is not there, so no `except` sees the error."""
    found = original(owner, tx, name)
    is_put_off = type(found) is GetAttrVariable and tx.current_instruction.opname == "LOAD_ATTR"
    is_missing = is_put_off and all(inspect.getattr_static(owner.value, n, tx) is tx for n in (name, "__getattr__"))
    if is_missing and is_ordinary_object(owner) and is_ours_to_mend(tx, read_missing):
        break_graph(Cause.FAILS_IN_EAGER, f"a {owner.python_type().__name__} has no attribute `{name}`")
    return found


def draw(original: Original, generator: VariableTracker, tx: Translator, name: str, *rest: object) -> VariableTracker:
    """Dynamo would start each call from the state that the generator had when the graph was traced."""
    if generator.source is not None and is_ours_to_mend(tx, draw):
        break_graph(Cause.PYTHON_STATE, f"`{name}` is called on a `random.Random` from outside")
    return original(generator, tx, name, *rest)


def draw_with_numpy(original: Original, function: NumpyVariable, tx: Translator, *rest: object) -> VariableTracker:
    """Dynamo would draw from torch's generator, whatever seed NumPy's has."""
    origin = getattr(function.value, "__module__", None) or type(getattr(function.value, "__self__", None)).__module__
    if str(origin).startswith("numpy.random") and is_ours_to_mend(tx, draw_with_numpy):
        break_graph(Cause.PYTHON_STATE, f"`numpy.random.{function.value.__name__}` is called")
    return original(function, tx, *rest)
