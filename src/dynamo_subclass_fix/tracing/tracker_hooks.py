"""Answers the questions that Dynamo asks of our trackers, and of `super()` on them."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

from torch._dynamo import variables
from torch._dynamo.variables.base import VariableTracker

from dynamo_subclass_fix.compat.basics import GETATTR_HOOK, Translator, break_graph, const
from dynamo_subclass_fix.compat.guards import guard_with
from dynamo_subclass_fix.compat.trackers import (
    HASATTR_HOOK,
    SLOT_HOOKS,
    call_builtin,
    is_a,
    key_wrapper,
    pinned,
    unbroken,
    unpack,
)
from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.tracing import attributes, calls
from dynamo_subclass_fix.tracing.builtin_calls import refuse_ordering
from dynamo_subclass_fix.tracing.class_lookup import find_member
from dynamo_subclass_fix.tracing.classes import hashes_by_identity
from dynamo_subclass_fix.tracing.exceptions import raise_traced
from dynamo_subclass_fix.tracing.plain import run_plain
from dynamo_subclass_fix.tracing.trackers import (
    Arguments,
    BoundMethod,
    Class,
    Instance,
    Keywords,
    NativeFunction,
    ScriptedFunction,
    instances_in,
    is_class,
    leaves,
    look_at,
    override_arguments,
)

Hook = Callable[..., Any]


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _call_method(instance: Instance, tx: Translator, name: str, args: Arguments, kwargs: Keywords) -> VariableTracker:
    if _is_special(name):
        return attributes.call_special(tx, instance, name, args, kwargs)
    return attributes.get_attribute(tx, instance, name).call_function(tx, list(args), kwargs)


def _call_torch_function(instance: Instance, tx: Translator, *call: Any) -> VariableTracker:
    return attributes.call_special(tx, instance, "__torch_function__", override_arguments(tx, *call))


def _real_value(instance: Instance) -> object:
    """What a function under `assume_constant_result` is given."""
    if instance.real is None or instance.entries or instance.fields or instance.namespace is not None:
        break_graph(
            f"a {instance.class_type.__name__} that compiled code made or changed is needed while compiling",
            "Pass what the function reads of it",
        )
    return instance.real


def _unpack(instance: Instance, tx: Translator, idxes: object = None) -> Arguments:
    return unpack(tx, attributes.call_special(tx, instance, "__iter__", []))


def _slot(special: str) -> Hook:
    def hook(tensor: VariableTracker, tx: Translator, *args: Any) -> VariableTracker:
        if special == "__setitem__" and args[1] is None:
            return tensor.call_method(tx, "__delitem__", [args[0]], {})
        return tensor.call_method(tx, special, list(args), {})

    return hook


def _slot_of_plain_tensor(special: str) -> Hook:
    def hook(original: Hook, tensor: VariableTracker, tx: Translator, *args: Any) -> VariableTracker:
        has_instance = instances_in(arg for arg in args if arg is not None)
        return _slot(special)(tensor, tx, *args) if has_instance else original(tensor, tx, *args)

    return hook


def _class_getattr(cls: Class, tx: Translator, name: str) -> VariableTracker:
    found = attributes.find_class_attribute(tx, cls.value, name)
    if found is None and not hasattr(cls.value, name):
        raise_traced(tx, AttributeError, f"type object '{cls.value.__name__}' has no attribute '{name}'")
    return found or getattr(variables.UserDefinedClassVariable, GETATTR_HOOK)(cls, tx, name)


def _function_getattr(function: NativeFunction, tx: Translator, name: str) -> VariableTracker:
    if not hasattr(function.value, name):
        raise_traced(tx, AttributeError, f"'{type(function.value).__name__}' object has no attribute '{name}'")
    value = getattr(function.value, name)
    if isinstance(value, types.GetSetDescriptorType):
        return NativeFunction(value)
    return const(value) if isinstance(value, (str, type(None))) else pinned(tx, value)


def _method_getattr(method: BoundMethod, tx: Translator, name: str) -> VariableTracker:
    own = {"__self__": method.receiver, "__func__": method.function, "__call__": method}
    return own.get(name) or call_builtin(tx, getattr, method.function, const(name))


def _find_through_super(proxy: VariableTracker, tx: Translator, name: str) -> VariableTracker | None:
    receiver = None if proxy.objvar is None else look_at(proxy.objvar)
    if receiver is None or not (is_a(receiver, Instance) or is_class(receiver)):
        return None
    cls, instance = (receiver.class_type, receiver) if is_a(receiver, Instance) else (receiver.value, None)
    after = proxy.typevar.as_python_constant()
    if after not in cls.__mro__:
        break_graph(f"super({after.__name__}, ...) is given a {cls.__name__}", "This raises TypeError in eager too")
    member = find_member(tx, cls, name, after)
    found = None if member is None else attributes.bind(tx, member, cls, instance)
    return found or raise_traced(tx, AttributeError, f"'super' object has no attribute '{name}'")


def _super_getattr(original: Hook, proxy: VariableTracker, tx: Translator, name: str) -> VariableTracker:
    return _find_through_super(proxy, tx, name) or original(proxy, tx, name)


def _super_call_method(
    original: Hook, proxy: VariableTracker, tx: Translator, name: str, args: Arguments, kwargs: Keywords
) -> VariableTracker:
    method = _find_through_super(proxy, tx, name)
    return original(proxy, tx, name, args, kwargs) if method is None else method.call_function(tx, args, kwargs)


def _look_up_function(
    original: Hook, table: Any, tx: Translator, name: str, args: Arguments, kwargs: Keywords
) -> VariableTracker:
    """Overrides keep sets of functions, which older releases treat as objects that they know nothing of."""
    is_set_test = name == "__contains__" and type(table.value) in (set, frozenset) and table.source is not None
    if not is_set_test or not is_a(look_at(args[0]), (NativeFunction, Class)):
        return original(table, tx, name, args, kwargs)
    key = args[0].as_python_constant()
    is_present = key in table.value
    guard_with(
        table.source, lambda found: (key in found) == is_present, lambda place: f"({key} in {place}) is {is_present}"
    )
    return const(is_present)


def _realize_all(original: Hook, cls: type, value: object, *args: Any, **kwargs: Any) -> Any:
    """It would guard on attributes that are only passed on, and follow a cycle among them for ever."""
    return value if is_a(value, Instance) else original(cls, value, *args, **kwargs)


def _wrap_key(original: Hook, key: object, vt: VariableTracker, *args: Any, **kwargs: Any) -> None:
    """Dynamo tells tensors, and trackers that it does not know, apart by identity alone."""
    for part in leaves([vt]):
        if is_a(part, BoundMethod) or (is_a(part, Instance) and not hashes_by_identity(part.class_type)):
            break_graph(f"a {part.python_type().__name__} with its own __hash__ is a key", "Use a name or a number")
    original(key, vt, *args, **kwargs)


def install(seams: Seams) -> None:
    hooks: dict[type, dict[str, Any]] = {
        Instance: {
            GETATTR_HOOK: lambda self, tx, name: attributes.get_attribute(tx, self, name),
            HASATTR_HOOK: lambda self, tx, name: const(attributes.find_attribute(tx, self, name) is not None),
            "call_function": lambda self, tx, args, kwargs: attributes.call_special(tx, self, "__call__", args, kwargs),
            "call_method": _call_method,
            "call_torch_function": _call_torch_function,
            "class_type_var": lambda self, tx: Class.of(tx, self.class_type),
            "get_real_value": _real_value,
            "unpack_var_sequence": _unpack,
            # The inherited tests would iterate to find out, and fire the overrides once more.
            "has_unpack_var_sequence": lambda self, tx: True,
            "has_force_unpack_var_sequence": lambda self, tx: True,
            **{hook: _slot(special) for hook, special in SLOT_HOOKS.items()},
        },
        Class: {
            GETATTR_HOOK: _class_getattr,
            "call_function": lambda self, tx, args, kwargs: calls.construct(tx, self.value, args, kwargs),
        },
        NativeFunction: {
            GETATTR_HOOK: _function_getattr,
            "call_function": lambda self, tx, args, kwargs: calls.call_native(tx, self.value, args, kwargs),
        },
        BoundMethod: {GETATTR_HOOK: _method_getattr},
        ScriptedFunction: {
            GETATTR_HOOK: lambda self, tx, name: call_builtin(tx, getattr, self.stock, const(name)),
            "call_function": lambda self, tx, args, kwargs: run_plain(tx, self.stock.call_function, args, kwargs),
        },
    }
    for tracker, table in hooks.items():
        for name, hook in table.items():
            seams.add(tracker, name, unbroken(hook))
    for name, special in SLOT_HOOKS.items():
        if special in ("__getitem__", "__setitem__", "__contains__") and name in vars(variables.TensorVariable):
            seams.wrap(variables.TensorVariable, name, _slot_of_plain_tensor(special), ("self", "tx"))
    seams.wrap(variables.SuperVariable, GETATTR_HOOK, _super_getattr, ("self", "tx", "name"))
    seams.wrap(variables.SuperVariable, "call_method", _super_call_method, ("self", "tx", "name", "args", "kwargs"))
    seams.wrap(variables.UserDefinedObjectVariable, "call_method", _look_up_function, ("self", "tx", "name", "args"))
    seams.wrap(variables.LazyVariableTracker, "realize_all", _realize_all, ("value",))
    seams.wrap(variables.BuiltinVariable, "_call_min_max_binary", refuse_ordering, ("self", "tx", "a", "b"))
    seams.wrap(key_wrapper(), "__init__", _wrap_key, ("self", "vt"))
