"""A metaclass's `__call__`, which Dynamo passes by when it makes an ordinary object."""

from __future__ import annotations

import enum
import inspect
import types
from typing import Any

from torch import Tensor
from torch._dynamo import variables
from torch._dynamo.variables import UserDefinedClassVariable, VariableTracker

from dynamo_subclass_fix.torch_api.compilation import Note
from dynamo_subclass_fix.torch_api.trackers import Arguments, Keywords, Original, Translator, is_a, pinned
from dynamo_subclass_fix.tracing.classes import find_in_mro, is_from_torch
from dynamo_subclass_fix.tracing.state import is_ours, is_ours_to_mend


def _is_users_call(call: object) -> bool:
    return type(call) is types.FunctionType and not is_from_torch(call) and call.__module__ != enum.__name__


#: The classes whose metaclass has just passed the call on.
_PASSED_ON: Note[set[type]] = Note("passed on by a metaclass", set)


def construct(
    original: Original, cls: UserDefinedClassVariable, tx: Translator, args: Arguments, kwargs: Keywords
) -> VariableTracker:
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
