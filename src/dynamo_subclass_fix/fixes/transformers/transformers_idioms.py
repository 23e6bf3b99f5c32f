"""Trace the Python that newer releases of transformers are written in, as newer releases of torch do.

Each ability applies only in code that transformers, peft or `kernels` has called.
"""

from __future__ import annotations

import functools
import inspect
import types
from typing import Any

from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, GetItemSource
from torch._dynamo.variables import (
    PythonModuleVariable,
    SuperVariable,
    UserFunctionVariable,
    UserMethodVariable,
    VariableTracker,
    dicts,
)

from dynamo_subclass_fix.fixes.transformers import model_outputs
from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.libraries import is_called_by
from dynamo_subclass_fix.torch_api.trackers import (
    GETATTR_HOOK,
    Arguments,
    Keywords,
    Original,
    Translator,
    const,
    lazy,
    pinned,
)
from dynamo_subclass_fix.tracing.python.exceptions import raise_traced

_LIBRARIES = ("transformers", "peft", "kernels")
_READ = ("self", "tx", "name")


def install(seams: Seams) -> None:
    seams.wrap(PythonModuleVariable, GETATTR_HOOK, _read_module, _READ)
    seams.wrap(UserFunctionVariable, GETATTR_HOOK, _read_function, _READ)
    seams.wrap(SuperVariable, "call_method", _call_inherited, ("self", "tx", "name", "args", "kwargs"))
    seams.wrap(dicts.HFPretrainedConfigVariable, GETATTR_HOOK, _read_configuration, _READ)
    seams.wrap(dicts.HFPretrainedConfigVariable, "call_hasattr", _ask_configuration, _READ)
    model_outputs.trace_their_methods(seams)


def _read_module(original: Original, module: PythonModuleVariable, tx: Translator, name: str) -> VariableTracker:
    """The library asks for a function of a newer torch inside a `try`, and Dynamo crashes on the missing name."""
    is_written = tx.output.side_effects.has_pending_mutation_of_attr(module, name)
    is_missing = not is_written and name not in vars(module.value)
    if is_missing and is_called_by(tx, *_LIBRARIES) and not hasattr(module.value, name):
        _guard_presence(module, name)
        raise_traced(tx, AttributeError, f"module {module.value.__name__!r} has no attribute {name!r}")
    return original(module, tx, name)


def _guard_presence(owner: VariableTracker, name: str) -> None:
    if owner.source is not None:
        install_guard(AttrSource(owner.source, name).make_guard(GuardBuilder.HASATTR))


def _read_function(original: Original, function: UserFunctionVariable, tx: Translator, name: str) -> VariableTracker:
    """Dynamo gives the descriptor of `__code__` in place of the code."""
    if name == "__func__" and isinstance(function, UserMethodVariable) and is_called_by(tx, *_LIBRARIES):
        return pinned(tx, function.fn)
    if name != "__code__" or function.source is None or not is_called_by(tx, *_LIBRARIES):
        return original(function, tx, name)
    source = AttrSource(function.source, name)
    install_guard(source.make_guard(GuardBuilder.ID_MATCH))
    return _Code(function.fn.__code__, source=source)


class _Code(VariableTracker):
    def __init__(self, code: types.CodeType, **options: Any) -> None:
        super().__init__(**options)
        self.code = code

    def python_type(self) -> type:
        return types.CodeType

    def var_getattr(self, tx: Translator, name: str) -> VariableTracker:
        value = getattr(self.code, name, None)
        return const(value) if isinstance(value, (int, str)) or name == "co_varnames" else super().var_getattr(tx, name)


def _ask_configuration(original: Original, config: VariableTracker, tx: Translator, name: str) -> VariableTracker:
    """Dynamo would not notice a setting that is added between calls."""
    _guard_presence(config, name)
    return original(config, tx, name)


def _read_configuration(original: Original, config: Any, tx: Translator, name: str) -> VariableTracker:
    """Dynamo runs a property for real, and guards on an object that the next call makes anew."""
    if not is_called_by(tx, *_LIBRARIES):
        return original(config, tx, name)
    found = inspect.getattr_static(type(config.obj), name, None)
    if isinstance(found, property) and hasattr(getattr(config.obj, name, None), "__dict__"):
        return pinned(tx, found.fget).call_function(tx, [config], {})
    if not hasattr(config.obj, name):
        _guard_presence(config, name)
        raise_traced(tx, AttributeError, f"{type(config.obj).__name__!r} object has no attribute {name!r}")
    return original(config, tx, name)


def _call_inherited(
    original: Original, parent: SuperVariable, tx: Translator, name: str, args: Arguments, kwargs: Keywords
) -> VariableTracker:
    """`super().get(key)` in a subclass of `dict`."""
    owner = parent.objvar and parent.objvar.realize()
    is_plain_call = name == "get" and len(args) in (1, 2) and not kwargs and args[0].is_python_constant()
    mapping = getattr(owner, "value", None)
    if not (is_plain_call and isinstance(mapping, dict) and owner.source and is_called_by(tx, *_LIBRARIES)):
        return original(parent, tx, name, args, kwargs)
    inherited = super(parent.typevar.as_python_constant(), type(mapping)).get
    if inherited is not dict.get or type(mapping).__getitem__ is not dict.__getitem__:
        return original(parent, tx, name, args, kwargs)
    key = args[0].as_python_constant()
    is_present = dict.__contains__(mapping, key)
    install_guard(
        owner.source.make_guard(functools.partial(GuardBuilder.DICT_CONTAINS, key=key, invert=not is_present))
    )
    if is_present:
        return lazy(mapping[key], GetItemSource(owner.source, key))
    return args[1] if args[1:] else const(None)
