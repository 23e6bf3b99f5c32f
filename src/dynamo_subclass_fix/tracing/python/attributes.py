"""Python's rules for reading, writing and deleting attributes, on instances and on their classes."""

from __future__ import annotations

import copy
import functools
import types
from typing import NoReturn

from torch._dynamo.source import AttrSource
from torch._dynamo.variables import ConstDictVariable, VariableTracker

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.trackers import Arguments, Keywords, Translator, const, lazy, pin, pinned
from dynamo_subclass_fix.tracing.backward.attributes import note_read
from dynamo_subclass_fix.tracing.backward.overrides import current_backward, note_class_use
from dynamo_subclass_fix.tracing.backward.reentrant import refuse_reading_a_reentrants_argument
from dynamo_subclass_fix.tracing.boundary.journal import record_write
from dynamo_subclass_fix.tracing.classes import DEFAULT_DISPATCH, MISSING, find_in_mro, is_native, is_tensor_accessor
from dynamo_subclass_fix.tracing.dispatch.inlining import method_tracker
from dynamo_subclass_fix.tracing.python import storage
from dynamo_subclass_fix.tracing.python.class_lookup import Member, find_member, is_descriptor, is_overridden
from dynamo_subclass_fix.tracing.python.construction import change_class
from dynamo_subclass_fix.tracing.python.exceptions import call_unless_missing, raise_traced
from dynamo_subclass_fix.tracing.state import state_of
from dynamo_subclass_fix.tracing.trackers import BoundMethod, Class, Instance, NativeFunction


def get_attribute(tx: Translator, instance: Instance, name: str) -> VariableTracker:
    return _look_up(tx, instance, name, catch=False) or raise_missing(tx, instance, name)


def find_attribute(tx: Translator, instance: Instance, name: str) -> VariableTracker | None:
    """As `hasattr` looks: None where reading the attribute raises AttributeError."""
    return _look_up(tx, instance, name, catch=True)


def raise_missing(tx: Translator, instance: Instance, name: str) -> NoReturn:
    raise_traced(tx, AttributeError, f"'{instance.class_type.__name__}' object has no attribute '{name}'")


def _look_up(tx: Translator, instance: Instance, name: str, catch: bool) -> VariableTracker | None:
    has_fallback = is_overridden(tx, instance.class_type, "__getattr__")
    if is_overridden(tx, instance.class_type, "__getattribute__"):
        found = _call(tx, special_method(tx, instance, "__getattribute__"), [const(name)], catch or has_fallback)
    else:
        found = object_getattribute(tx, instance, name, catch or has_fallback)
    if found is None and has_fallback:
        return _call(tx, special_method(tx, instance, "__getattr__"), [const(name)], catch)
    return found


def _call(tx: Translator, function: VariableTracker | None, args: Arguments, catch: bool) -> VariableTracker | None:
    if function is None:
        return None
    return call_unless_missing(tx, function, *args) if catch else function.call_function(tx, args, {})


def object_getattribute(tx: Translator, instance: Instance, name: str, catch: bool = False) -> VariableTracker | None:
    member = find_member(tx, instance.class_type, name)
    if member is None or not member.is_torchs:
        note_class_use(tx, instance)
    found = None
    if member is None or not (member.is_data_descriptor and is_descriptor(type(member.raw))):
        found = storage.read_entry(tx, instance, name)
        if found is not None:
            refuse_reading_a_reentrants_argument(tx, instance, name)
    if found is None and member is not None:
        found = bind(tx, member, instance.class_type, instance, catch)
        is_stored = isinstance(member.raw, types.MemberDescriptorType) or _is_state_of_input(tx, instance, member)
        if is_descriptor(type(member.raw)) and not is_stored:
            return found
    note_read(tx, instance, name, found)
    return found


def _is_state_of_input(tx: Translator, instance: Instance, member: Member) -> bool:
    """Torch's own layers ask a checkpoint's weights for `requires_grad` only to choose between equal ways."""
    names = ("__dict__",) if current_backward(tx.output) is None else ("__dict__", "requires_grad")
    return member.name in names and instance.real is not None and isinstance(member.raw, types.GetSetDescriptorType)


def special_method(tx: Translator, instance: Instance, name: str) -> VariableTracker | None:
    """As the interpreter finds a special method: on the class alone, past every hook."""
    member = find_member(tx, instance.class_type, name)
    if member is not None and not member.is_torchs and name != "__torch_function__":
        note_class_use(tx, instance)
    return None if member is None else bind(tx, member, instance.class_type, instance)


def call_special(
    tx: Translator, instance: Instance, name: str, args: Arguments, kwargs: Keywords | None = None
) -> VariableTracker:
    method = special_method(tx, instance, name)
    if method is None:
        break_graph(Cause.FAILS_IN_EAGER, f"{instance.class_type.__name__} has no {name}")
    return method.call_function(tx, list(args), kwargs or {})


def bind(
    tx: Translator, member: Member, cls: type, instance: Instance | None, catch: bool = False
) -> VariableTracker | None:
    """The descriptor protocol. `instance` is None for access through the class."""
    raw = member.raw
    if member.assigned is not None:
        return member.assigned
    if raw is DEFAULT_DISPATCH:
        return BoundMethod(NativeFunction(raw.__func__), Class.of(tx, cls))
    if isinstance(raw, staticmethod):
        return _function(tx, raw.__func__)
    if isinstance(raw, classmethod):
        return BoundMethod(_function(tx, raw.__func__), Class.of(tx, cls))
    if not is_descriptor(type(raw)):
        return NativeFunction(raw) if is_native(raw) else lazy(raw, AttrSource(pin(tx, member.owner), member.name))
    if isinstance(raw, types.FunctionType) or is_native(raw):
        return _function(tx, raw) if instance is None else BoundMethod(_function(tx, raw), instance)
    getter = find_in_mro(type(raw), "__get__")
    if isinstance(getter, types.FunctionType) and getter.__module__ != "functools":
        arguments = [pinned(tx, raw), instance or const(None), Class.of(tx, cls)]
        return _call(tx, pinned(tx, getter), arguments, catch)
    return pinned(tx, raw) if instance is None else _read_builtin_descriptor(tx, member, instance, catch)


def _function(tx: Translator, function: object) -> VariableTracker:
    return NativeFunction(function) if is_native(function) else method_tracker(tx, function)


def _read_builtin_descriptor(tx: Translator, member: Member, instance: Instance, catch: bool) -> VariableTracker | None:
    raw = member.raw
    if isinstance(raw, types.MemberDescriptorType):
        return storage.read_slot(tx, instance, raw)
    if isinstance(raw, types.GetSetDescriptorType):
        if raw.__name__ == "__class__":
            return Class.of(tx, instance.class_type)
        if raw.__name__ == "__dict__":
            return storage.namespace_of(tx, instance)
        if is_tensor_accessor(raw.__get__):
            return NativeFunction(raw.__get__).call_function(tx, [instance], {})
    if isinstance(raw, property):
        return None if raw.fget is None else _call(tx, _function(tx, raw.fget), [instance], catch)
    if isinstance(raw, functools.cached_property):
        value = _call(tx, pinned(tx, raw.func), [instance], catch)
        if value is not None:
            storage.write_entry(tx, instance, member.name, value)
        return value
    if isinstance(raw, functools.partialmethod) and (isinstance(raw.func, types.FunctionType) or is_native(raw.func)):
        arguments = [_function(tx, raw.func), instance, *(pinned(tx, value) for value in raw.args)]
        keywords = {name: pinned(tx, value) for name, value in raw.keywords.items()}
        return pinned(tx, functools.partial).call_function(tx, arguments, keywords)
    return _refuse_descriptor(member)


def _refuse_descriptor(member: Member) -> NoReturn:
    happened = f"{member.owner.__name__}.{member.name} is a {type(member.raw).__name__}, which cannot be traced"
    break_graph(Cause.DESCRIPTOR, happened)


def object_setattr(tx: Translator, instance: Instance, name: str, value: VariableTracker | None) -> None:
    """`object.__setattr__`; with None, `object.__delattr__`."""
    member = find_member(tx, instance.class_type, name)
    if member is not None and member.is_data_descriptor:
        _write_descriptor(tx, member, instance, value)
    elif value is None and storage.read_entry(tx, instance, name) is None:
        raise_missing(tx, instance, name)
    else:
        storage.write_entry(tx, instance, name, value)


def _write_descriptor(tx: Translator, member: Member, instance: Instance, value: VariableTracker | None) -> None:
    raw, hook = member.raw, "__delete__" if value is None else "__set__"
    arguments: Arguments = [instance] if value is None else [instance, value]
    setter = find_in_mro(type(raw), hook)
    if isinstance(setter, types.FunctionType):
        pinned(tx, setter).call_function(tx, [pinned(tx, raw), *arguments], {})
    elif isinstance(raw, types.MemberDescriptorType):
        if value is None and storage.read_slot(tx, instance, raw) is None:
            raise_traced(tx, AttributeError, member.name)
        storage.write_field(tx, instance, member.name, value)
    elif isinstance(raw, property):
        function = raw.fdel if value is None else raw.fset
        if function is None:
            missing = "deleter" if value is None else "setter"
            message = f"property '{member.name}' of '{instance.class_type.__name__}' object has no {missing}"
            raise_traced(tx, AttributeError, message)
        _function(tx, function).call_function(tx, arguments, {})
    elif setter is not MISSING and is_tensor_accessor(getattr(raw, hook)):
        NativeFunction(getattr(raw, hook)).call_function(tx, arguments, {})
    elif member.name == "__dict__" and isinstance(value, ConstDictVariable):
        storage.replace_namespace(tx, instance, value)
    elif member.name == "__class__" and value is not None:
        change_class(tx, instance, value.as_python_constant())
    else:
        _refuse_descriptor(member)


def find_class_attribute(tx: Translator, cls: type, name: str) -> VariableTracker | None:
    """None if the name is missing or is the metaclass's business."""
    if name in ("__name__", "__qualname__", "__module__"):
        return const(getattr(cls, name))
    if Member(find_in_mro(type(cls), name), type(cls), name).is_data_descriptor:
        return None
    member = find_member(tx, cls, name)
    if member is None and name == "__copy__" and tx.f_code is copy.copy.__code__:
        return NativeFunction(copy.copy)  # Where Dynamo inlines `copy.copy`, this leads it to our model of that.
    return None if member is None else bind(tx, member, cls, None)


def set_class_attribute(tx: Translator, cls: type, name: str, value: VariableTracker | None) -> None:
    member = find_member(tx, cls, name)
    is_own = member is not None and member.owner is cls
    if (
        name.startswith("__")
        or find_in_mro(type(cls), "__setattr__") is not vars(type)["__setattr__"]
        or find_in_mro(type(cls), name) is not MISSING
        or (not is_own if value is None else is_descriptor(_type_of(value)))
    ):
        break_graph(Cause.CLASS_CHANGE, f"compiled code changes {cls.__name__}.{name}")
    record_write(tx, cls, Class.of(tx, cls), name, value)
    state_of(tx.output).class_writes[cls, name] = value


def _type_of(value: VariableTracker) -> type:
    try:
        return value.python_type()
    except NotImplementedError:
        return types.FunctionType  # Only callables have no known type.
