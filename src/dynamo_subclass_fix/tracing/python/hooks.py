"""Where Dynamo's own trackers meet ours: `super()`, subscripts, sets of functions and the keys of dicts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._dynamo.variables.base import VariableTracker

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.guards import guard_with
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.trackers import Arguments, Keywords, Translator, const, is_a
from dynamo_subclass_fix.tracing.classes import hashes_by_identity
from dynamo_subclass_fix.tracing.python import attributes
from dynamo_subclass_fix.tracing.python.class_lookup import find_member
from dynamo_subclass_fix.tracing.python.exceptions import raise_traced
from dynamo_subclass_fix.tracing.trackers import (
    BoundMethod,
    Class,
    Instance,
    NativeFunction,
    instances_in,
    is_class,
    leaves,
    look_at,
    slot_hook,
)

Hook = Callable[..., Any]


def call_slot_of_plain(
    special: str, original: Hook, tensor: VariableTracker, tx: Translator, *args: VariableTracker
) -> VariableTracker:
    """`plain[instance]` and the like, which newer releases trace through a type slot and not through `call_method`."""
    has_instance = instances_in(arg for arg in args if arg is not None)
    return slot_hook(special)(tensor, tx, *args) if has_instance else original(tensor, tx, *args)


def _find_through_super(proxy: VariableTracker, tx: Translator, name: str) -> VariableTracker | None:
    receiver = None if proxy.objvar is None else look_at(proxy.objvar)
    if receiver is None or not (is_a(receiver, Instance) or is_class(receiver)):
        return None
    cls, instance = (receiver.class_type, receiver) if is_a(receiver, Instance) else (receiver.value, None)
    after = proxy.typevar.as_python_constant()
    if after not in cls.__mro__:
        break_graph(Cause.FAILS_IN_EAGER, f"super({after.__name__}, ...) is given a {cls.__name__}")
    member = find_member(tx, cls, name, after)
    found = None if member is None else attributes.bind(tx, member, cls, instance)
    return found or raise_traced(tx, AttributeError, f"'super' object has no attribute '{name}'")


def super_getattr(original: Hook, proxy: VariableTracker, tx: Translator, name: str) -> VariableTracker:
    return _find_through_super(proxy, tx, name) or original(proxy, tx, name)


def super_call_method(
    original: Hook, proxy: VariableTracker, tx: Translator, name: str, args: Arguments, kwargs: Keywords
) -> VariableTracker:
    method = _find_through_super(proxy, tx, name)
    return original(proxy, tx, name, args, kwargs) if method is None else method.call_function(tx, args, kwargs)


def look_up_function(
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


def realize_all(original: Hook, cls: type, value: object, *args: Any, **kwargs: Any) -> Any:
    """It would guard on attributes that are only passed on, and follow a cycle among them for ever."""
    return value if is_a(value, Instance) else original(cls, value, *args, **kwargs)


def wrap_key(original: Hook, key: object, vt: VariableTracker, *args: Any, **kwargs: Any) -> None:
    """Dynamo tells tensors, and trackers that it does not know, apart by identity alone."""
    for part in leaves([vt]):
        if is_a(part, BoundMethod) or (is_a(part, Instance) and not hashes_by_identity(part.class_type)):
            break_graph(Cause.KEY, f"a {part.python_type().__name__} with its own __hash__ is a key")
    original(key, vt, *args, **kwargs)
