"""Tracing into a Python function that Dynamo would put in the graph whole, where it would meet no subclass."""

from __future__ import annotations

import functools
import linecache
import os
import types
from collections.abc import Callable, Iterable

import torch
from torch._dynamo.variables import TorchInGraphFunctionVariable, VariableTracker

from dynamo_subclass_fix.torch_api.trackers import Arguments, Keywords, Translator, pinned
from dynamo_subclass_fix.tracing.classes import (
    ATTRIBUTE_HOOKS,
    is_from_torch,
    is_torch_code,
    overridden_names,
    own_names,
)
from dynamo_subclass_fix.tracing.mentions import OPERATOR, names_used
from dynamo_subclass_fix.tracing.python.class_lookup import find_member
from dynamo_subclass_fix.tracing.python.storage import real_entries
from dynamo_subclass_fix.tracing.trackers import Instance

_TORCH_FOLDER = os.path.dirname(torch.__file__)
_COPIES_FOLDER = f"<inlined>{_TORCH_FOLDER}"
_INTROSPECTION = frozenset(("isinstance", "type", "getattr", "hasattr", "setattr", "vars", "__class__", "__dict__"))
_NO_OPERATORS = _INTROSPECTION | ATTRIBUTE_HOOKS | {"__setattr__", "__delattr__", "__hash__"}
_REFUSED_NAMES = ("__setattr__", "__setitem__", "__delattr__", "__delitem__")


def inline(tx: Translator, function: Callable[..., object], args: Arguments, kwargs: Keywords) -> VariableTracker:
    return pinned(tx, _inlinable_copy(function)).call_function(tx, list(args), kwargs)


def call_torchs_helper(tx: Translator, function: object, args: Arguments, kwargs: Keywords) -> VariableTracker | None:
    """Dynamo never expects to be inside torch's functions, so it has no rule for the private ones that they call."""
    if not tx.f_code.co_filename.startswith(_COPIES_FOLDER):
        return None
    if isinstance(function, types.FunctionType):
        return inline(tx, function, args, kwargs) if is_torch_code(function) else None
    is_operation = isinstance(function, types.BuiltinFunctionType) and is_from_torch(function)
    return TorchInGraphFunctionVariable(function).call_function(tx, args, kwargs) if is_operation else None


def method_tracker(tx: Translator, function: object) -> VariableTracker:
    """A user's method. Some releases inline those that write on ordinary objects only."""
    is_refused = isinstance(function, types.FunctionType) and function.__code__.co_name in _REFUSED_NAMES
    return pinned(tx, _inlinable_copy(function) if is_refused else function)


@functools.lru_cache(maxsize=512)
def _inlinable_copy(function: types.FunctionType) -> types.FunctionType:
    """Dynamo refuses a function for its identity, its file's path or its name, so the copy has another of each."""
    code = function.__code__
    name = f"{code.co_name}_" if code.co_name in _REFUSED_NAMES else code.co_name
    file = code.co_filename.replace(_TORCH_FOLDER, _COPIES_FOLDER, 1)
    if file != code.co_filename:
        linecache.cache[file] = (0, None, linecache.getlines(code.co_filename), file)  # for tracebacks
    code = code.replace(co_filename=file, co_name=name)
    copy = types.FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__, copy.__module__ = function.__kwdefaults__, __name__
    return copy


def would_notice(tx: Translator, function: types.FunctionType, instances: Iterable[Instance]) -> bool:
    """Whether the function's code might do something else with these instances than with plain tensors."""
    used = names_used(function)
    for instance in instances:
        cls = instance.class_type
        if is_torch_code(function):
            special = overridden_names(cls)
        else:
            state = {*instance.entries, *(() if instance.real is None else real_entries(instance.real))}
            special = own_names(cls) | state | _INTROSPECTION
        if any(name.startswith("__") and name not in _NO_OPERATORS for name in special):
            special.add(OPERATOR)
        if "__getattribute__" in special or special & used:
            return True
        for name in used.intersection(vars(torch._C.TensorBase)):
            find_member(tx, cls, name)  # guards against an override added later
    return False
