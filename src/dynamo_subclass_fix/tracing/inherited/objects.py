"""Setters, metaclasses, generators of random numbers, and hooks that a module gains after it has been compiled."""

from __future__ import annotations

import enum
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import (
    DeletedVariable,
    UnspecializedNNModuleVariable,
    UserDefinedClassVariable,
    UserDefinedObjectVariable,
    VariableTracker,
)
from torch._guards import Guard

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import Note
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
from dynamo_subclass_fix.tracing.state import has_met_a_subclass, is_ours, is_ours_to_mend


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


def _is_users_call(call: object) -> bool:
    return type(call) is types.FunctionType and not is_from_torch(call) and call.__module__ != enum.__name__


#: The classes whose metaclass has just passed the call on.
_PASSED_ON: Note[set[type]] = Note("passed on by a metaclass", set)


def construct(
    original: Original, cls: UserDefinedClassVariable, tx: Translator, args: Arguments, kwargs: Keywords
) -> VariableTracker:
    """Dynamo would make an object without asking the metaclass, which may have answered with an earlier one."""
    if _is_users_call(call := find_in_mro(type(cls.value), "__call__")) and not issubclass(cls.value, Tensor):
        if cls.value in (passed := _PASSED_ON.of(tx.output)):
            passed.remove(cls.value)
        elif is_ours_to_mend(tx, construct):
            return pinned(tx, call).call_function(tx, [cls, *args], kwargs)
    return original(cls, tx, args, kwargs)


def _call_behind(tx: Translator, proxy: Any, name: str) -> object:
    """What `super().__call__` means in a metaclass. None for any other use of `super()`."""
    cls = proxy.objvar.realize() if name == "__call__" and proxy.objvar is not None else None
    if not is_a(cls, UserDefinedClassVariable) or not is_ours(tx.output):
        return None
    order, after = inspect.getmro(type(cls.value)), proxy.typevar.as_python_constant()
    later = order[order.index(after) + 1 :] if after in order else ()
    return next((vars(each)[name] for each in later if name in vars(each)), None)


def read_through_super(original: Original, proxy: Any, tx: Translator, name: str) -> VariableTracker:
    """Dynamo would search the bases of the class, and not those of its metaclass."""
    return (
        original(proxy, tx, name) if _call_behind(tx, proxy, name) is None else variables.GetAttrVariable(proxy, name)
    )


def construct_through_super(
    original: Original, proxy: Any, tx: Translator, name: str, args: Arguments, kwargs: Keywords
) -> VariableTracker:
    if (call := _call_behind(tx, proxy, name)) is None:
        return original(proxy, tx, name, args, kwargs)
    cls = proxy.objvar.realize()
    if _is_users_call(call):
        return pinned(tx, call).call_function(tx, [cls, *args], kwargs)
    _PASSED_ON.of(tx.output).add(cls.value)
    return cls.call_function(tx, args, kwargs)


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


def guard_global_hooks(output: OutputGraph) -> None:
    """From 2.8, Dynamo does the same with the first hook that is registered for all modules."""
    if any(is_a(each, UnspecializedNNModuleVariable) for each in output.side_effects.id_to_variable.values()):
        module = output.root_tx.import_source(torch.nn.Module.__module__)
        for kind in ("forward", "forward_pre", "backward", "backward_pre"):
            install_guard(AttrSource(module, f"_global_{kind}_hooks").make_guard(GuardBuilder.SEQUENCE_LENGTH))
