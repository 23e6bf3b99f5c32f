"""Setters, metaclasses, generators of random numbers, and hooks that a module gains after it has been compiled."""

from __future__ import annotations

import enum
import types
from collections.abc import Callable
from typing import Any

from torch._dynamo.variables import (
    DeletedVariable,
    UserDefinedClassVariable,
    UserDefinedObjectVariable,
    VariableTracker,
)
from torch._guards import Guard

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.trackers import (
    Arguments,
    Keywords,
    Original,
    Translator,
    call_pinned,
    const,
    is_a,
    known_value,
    pinned,
)
from dynamo_subclass_fix.tracing.classes import find_in_mro, is_from_torch
from dynamo_subclass_fix.tracing.state import has_met_a_subclass, is_ours_to_mend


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
    if is_property := type(member) is property:
        function = getattr(member, "fdel" if is_deletion else "fset")
    else:
        function = find_in_mro(type(member), "__delete__" if is_deletion else "__set__")
    if type(function) is not types.FunctionType or not is_ours_to_mend(tx, assign):
        return original(owner, tx, name, value, *args, **kwargs)
    given = [owner] if is_deletion else [owner, value]
    call_pinned(tx, function, *(given if is_property else [pinned(tx, member), *given]))
    return const(None)


def construct(
    original: Original, cls: UserDefinedClassVariable, tx: Translator, args: Arguments, kwargs: Keywords
) -> VariableTracker:
    """Dynamo would make an object without asking the metaclass, which may have answered with an earlier one."""
    call = find_in_mro(type(cls.value), "__call__")
    is_skipped = type(call) is types.FunctionType and not is_from_torch(call) and call.__module__ != enum.__name__
    if is_skipped and is_ours_to_mend(tx, construct):
        happened = f"the metaclass of {cls.value.__name__} defines __call__"
        break_graph(Cause.METACLASS, happened, "Make the object before the call")
    return original(cls, tx, args, kwargs)


def draw(original: Original, generator: VariableTracker, tx: Translator, name: str, *rest: object) -> VariableTracker:
    """Dynamo would start each call from the state that the generator had when the graph was traced."""
    if generator.source is not None and is_ours_to_mend(tx, draw):
        break_graph(Cause.PYTHON_STATE, f"`{name}` is called on a `random.Random` from outside")
    return original(generator, tx, name, *rest)


def guard_hooks(original: Callable[..., None], builder: Any, guard: Guard) -> None:
    """By default Dynamo goes on without a module's first hook, if that is registered after the first call."""
    if has_met_a_subclass(builder.check_fn_manager.output_graph):
        builder.SEQUENCE_LENGTH(guard)
    else:
        original(builder, guard)
