"""Reading and assigning a wrapper's attributes, where Dynamo would refuse them or pass them over."""

from __future__ import annotations

import dis
import functools
import inspect
import types
from typing import Any, NoReturn

import torch
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import SuperVariable, SymNodeVariable, TensorVariable, VariableTracker

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import trace_or_restart
from dynamo_subclass_fix.torch_api.guards import guard_instance_entry
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.tensors import inner_names
from dynamo_subclass_fix.torch_api.trackers import (
    Original,
    Translator,
    build,
    call_pinned,
    const,
    is_a,
    is_unrealised,
    pending_writes,
    pin,
    pinned,
    sequence_items,
    unrealised_value,
    unwrapped,
)
from dynamo_subclass_fix.tracing.boundary.journal import record_write
from dynamo_subclass_fix.tracing.classes import ATTRIBUTE_HOOKS, find_in_mro, is_native, is_users_wrapper, own_names
from dynamo_subclass_fix.tracing.python.class_lookup import Member, find_member, is_assigned_in_a_class, is_descriptor
from dynamo_subclass_fix.tracing.python.exceptions import raise_traced
from dynamo_subclass_fix.tracing.python.objects import is_tracked
from dynamo_subclass_fix.tracing.trackers import BoundMethod, fake_of
from dynamo_subclass_fix.tracing.wrappers import inner_tensors, metadata

_WRITING_OPCODES = frozenset(("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL"))
_WRITING_CALLS = frozenset(("append", "extend", "setattr"))


def is_graph_value(tracker: VariableTracker) -> bool:
    """Whether it is, or holds, something that must reach a call through the graph."""
    tracker = tracker.realize()
    is_node = is_a(tracker, (TensorVariable, SymNodeVariable))
    return is_node or any(map(is_graph_value, sequence_items(tracker) or ()))


def own_member(tx: Translator, tensor: VariableTracker, name: str) -> object:
    if not metadata.is_wrapper(tensor) or name not in own_names(type(fake_of(tensor))) or tx.output.export:
        return None
    return getattr(find_member(tx, type(fake_of(tensor)), name), "raw", None)


def may_write(function: types.FunctionType) -> bool:
    opcodes = {step.opname for step in dis.get_instructions(function)}
    return bool(opcodes & _WRITING_OPCODES or _WRITING_CALLS.intersection(function.__code__.co_names))


def get_attribute(original: Original, tensor: VariableTracker, tx: Translator, name: str) -> VariableTracker:
    if not metadata.is_wrapper(tensor) or tx.output.export:
        return original(tensor, tx, name)
    fake, member = fake_of(tensor), own_member(tx, tensor, name)
    if name == "__class__":
        return pinned(tx, type(fake))
    if name == "__dict__":
        refuse_namespace(tensor)
    if found := inner_tensors.read(tx, tensor, name) or _read_data(tx, tensor, name):
        return found
    if name in vars(fake) and not isinstance(member, property):
        origin = metadata.origin_of(tx, vars(fake)[name]) if tensor.source is None else None
        return origin or original(tensor, tx, name)
    if isinstance(member, property) and inspect.isfunction(member.fget) and name not in inner_names(fake):
        trace = functools.partial(call_pinned, tx, member.fget, tensor)
        if _needs_tracing(tensor, name, member.fget):
            return trace()
        if not hasattr(torch.Tensor, name) and (result := trace_or_restart(tx, member.fget, trace)):
            return result
    if method := _bind_to_class(tx, member, type(fake)):
        return method
    if _is_missing_from_result(tx, tensor, name):
        raise_traced(tx, AttributeError, f"'{type(fake).__name__}' object has no attribute '{name}'")
    return original(tensor, tx, name)


def _bind_to_class(tx: Translator, member: object, cls: type) -> VariableTracker | None:
    if not (isinstance(member, (classmethod, staticmethod)) and isinstance(member.__func__, types.FunctionType)):
        return None
    function = pinned(tx, member.__func__)
    return function if isinstance(member, staticmethod) else BoundMethod(function, pinned(tx, cls))


def _is_method(member: object) -> bool:
    return inspect.isfunction(member) or is_native(member)


def get_inherited(original: Original, proxy: SuperVariable, tx: Translator, name: str) -> VariableTracker:
    """Dynamo takes all that `super()` finds for a method of the instance: always true, and never None."""
    if proxy.objvar is None or tx.output.export or not is_wrapper_lazily(proxy.objvar):
        return original(proxy, tx, name)
    tensor, after = proxy.objvar.realize(), proxy.typevar.as_python_constant()
    cls = type(fake_of(tensor))
    member = find_member(tx, cls, name, after) if after in cls.__mro__ else None
    # Dynamo's `object.__getattribute__` finds nothing on a tensor.
    if member is None or (member.raw is not object.__getattribute__ and _is_method(member.raw)):
        return original(proxy, tx, name)
    if not member.is_torchs:
        if isinstance(member.raw, property) and inspect.isfunction(member.raw.fget):
            return call_pinned(tx, member.raw.fget, tensor)
        if found := member.assigned or _bind_to_class(tx, member.raw, cls) or _class_data(tx, member):
            return found
    break_graph(Cause.WRAPPER_SUPER, f"a {cls.__name__} reads `{name}` through super()")


def has_attribute(original: Original, tensor: VariableTracker, tx: Translator, name: str) -> VariableTracker:
    """Dynamo finds no method on a result, and would not expect the traced error for a name that it lacks."""
    if metadata.is_wrapper(tensor) and not tx.output.export:
        if inspect.isfunction(own_member(tx, tensor, name)):
            return const(True)
        if _is_missing_from_result(tx, tensor, name):
            return const(False)
    return original(tensor, tx, name)


def _is_missing_from_result(tx: Translator, tensor: VariableTracker, name: str) -> bool:
    fake = fake_of(tensor)
    if tensor.source is not None or name in vars(fake) or name in pending_writes(tx, tensor):
        return False
    return ATTRIBUTE_HOOKS.isdisjoint(own_names(type(fake))) and find_member(tx, type(fake), name) is None


def _read_data(tx: Translator, tensor: VariableTracker, name: str) -> VariableTracker | None:
    """Dynamo does not guard on the class attributes of a result, and reads nothing of an input with `__getattr__`."""
    fake, argument = fake_of(tensor), tensor.as_proxy().node.meta.get("grapharg")
    fallback, is_input = own_member(tx, tensor, "__getattr__"), tensor.source is not None
    is_left_to_dynamo = fallback is None and not is_assigned_in_a_class(tx, type(fake), name)
    if (is_input and (argument is None or is_left_to_dynamo)) or name in pending_writes(tx, tensor):
        return None
    member, wrapper = find_member(tx, type(fake), name), argument.example if is_input else fake
    if member is not None and member.is_data_descriptor:
        return None
    if name in vars(wrapper):
        return build(tx, vars(wrapper)[name], AttrSource(tensor.source, name)) if is_input else None
    if is_input:
        guard_instance_entry(tensor.source, name, present=False)
    if member is None:
        return call_pinned(tx, fallback, tensor, const(name)) if inspect.isfunction(fallback) else None
    return member.assigned or _class_data(tx, member)


def _class_data(tx: Translator, member: Member) -> VariableTracker | None:
    is_data = not member.is_torchs and not is_descriptor(type(member.raw))
    return build(tx, member.raw, AttrSource(pin(tx, member.owner), member.name)) if is_data else None


def _needs_tracing(tensor: VariableTracker, name: str, getter: types.FunctionType) -> bool:
    """Dynamo reads an input's property from the real object, and one that Tensor also has from what it knows."""
    fake = fake_of(tensor)
    if name in ("shape", "dtype", "device", "ndim"):
        return str(getattr(fake, name)) != str(getattr(torch.Tensor, name).__get__(fake))
    if hasattr(torch.Tensor, name):
        return hasattr(TensorVariable, f"method_attr_{name}")
    return may_write(getter) or tensor.as_proxy().node.op != "placeholder"


def refuse_namespace(tensor: VariableTracker) -> NoReturn:
    break_graph(Cause.WRAPPER_NAMESPACE, f"the `__dict__` of a {type(fake_of(tensor)).__name__} is used")


def refuse_unseen_write(tensor: VariableTracker, name: str) -> None:
    """The fake would keep its old metadata."""
    if name in vars(fake := fake_of(tensor)):
        break_graph(Cause.WRAPPER_NAMESPACE, f"`{name}` of a {type(fake).__name__} is deleted, or set past `setattr`")


def set_attribute(tx: Translator, tensor: Any, name: str, value: VariableTracker) -> VariableTracker | None:
    """Dynamo records a write to a wrapper's attribute for later, so operations on the fake would not see it."""
    fake = fake_of(tensor)
    member = find_in_mro(type(fake), name)
    if isinstance(member, property) and isinstance(member.fset, types.FunctionType):
        return call_pinned(tx, member.fset, tensor, value)
    if hasattr(member, "__set__") and name != "data":
        return None
    is_recorded = tx.output.side_effects.is_attribute_mutation(tensor)
    if name not in ("data", *vars(fake)) and is_recorded and (tensor.source is not None or is_graph_value(value)):
        return None  # It is no metadata, and Dynamo can keep it.
    if name in ("data", *inner_names(fake)) or "__setattr__" in own_names(type(fake)):
        break_graph(Cause.WRAPPER_REPLACED, f"`{name}` of a {type(fake).__name__} is replaced")
    changes = {name: metadata.materialise(tx, value)}
    tensor.proxy = metadata.relabelled(tx, tx.output.current_tracer, tensor.as_proxy(), changes).as_proxy()
    if is_tracked(tx, tensor):
        return None
    record_write(tx, tensor, tensor, name, value)  # `__tensor_flatten__` may leave it out
    return const(None)


def is_wrapper_lazily(tracker: VariableTracker) -> bool:
    if is_unrealised(tracker):
        return is_users_wrapper(type(unrealised_value(tracker)))
    return metadata.is_wrapper(unwrapped(tracker))
