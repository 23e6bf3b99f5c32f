"""Where Dynamo handles our trackers without asking them: `super()`, subscripts, keys, and a few instructions."""

from __future__ import annotations

import dis
import enum
import functools
from typing import Any

from torch._dynamo.bytecode_transformation import Instruction
from torch._dynamo.variables import SuperVariable, UserDefinedObjectVariable, VariableTracker

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.bytecode import precede_instruction
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.guards import guard_with
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.trackers import (
    Arguments,
    Keywords,
    Original,
    Translator,
    call_builtin,
    const,
    is_a,
    key_wrapper,
    sequence_items,
    unwrapped,
)
from dynamo_subclass_fix.tracing.boundary.carried import compare_with_none, load_unread, store_unread
from dynamo_subclass_fix.tracing.classes import has_own_torch_function, hashes_by_identity
from dynamo_subclass_fix.tracing.python import attributes
from dynamo_subclass_fix.tracing.python.class_lookup import find_member, is_overridden
from dynamo_subclass_fix.tracing.python.contents import constant_of
from dynamo_subclass_fix.tracing.python.exceptions import raise_traced
from dynamo_subclass_fix.tracing.state import is_ours_to_mend
from dynamo_subclass_fix.tracing.trackers import (
    BoundMethod,
    Class,
    Instance,
    NativeFunction,
    fake_of,
    instances_in,
    is_class,
    is_tensor,
    leaves,
    look_at,
    slot_hook,
)


def call_slot_of_plain(
    special: str, original: Original, tensor: VariableTracker, tx: Translator, *args: VariableTracker
) -> VariableTracker:
    """`plain[instance]` and the like, which newer releases trace through a type slot and not through `call_method`."""
    has_instance = instances_in(arg for arg in args if arg is not None)
    return slot_hook(special)(tensor, tx, *args) if has_instance else original(tensor, tx, *args)


def _find_through_super(proxy: SuperVariable, tx: Translator, name: str) -> VariableTracker | None:
    receiver = None if proxy.objvar is None else look_at(proxy.objvar)
    if receiver is None or not (is_a(receiver, Instance) or is_class(receiver)):
        return None
    cls, instance = (
        (receiver.class_type, receiver) if is_a(receiver, Instance) else (receiver.as_python_constant(), None)
    )
    after = proxy.typevar.as_python_constant()
    if after not in cls.__mro__:
        break_graph(Cause.FAILS_IN_EAGER, f"super({after.__name__}, ...) is given a {cls.__name__}")
    member = find_member(tx, cls, name, after)
    found = None if member is None else attributes.bind(tx, member, cls, instance)
    return found or raise_traced(tx, AttributeError, f"'super' object has no attribute '{name}'")


def super_getattr(original: Original, proxy: SuperVariable, tx: Translator, name: str) -> VariableTracker:
    return _find_through_super(proxy, tx, name) or original(proxy, tx, name)


def super_call_method(
    original: Original, proxy: SuperVariable, tx: Translator, name: str, args: Arguments, kwargs: Keywords
) -> VariableTracker:
    method = _find_through_super(proxy, tx, name)
    return original(proxy, tx, name, args, kwargs) if method is None else method.call_function(tx, args, kwargs)


def look_up_function(
    original: Original, table: UserDefinedObjectVariable, tx: Translator, name: str, args: Arguments, kwargs: Keywords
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


def realize_all(original: Original, cls: type, value: object, *args: object, **kwargs: object) -> object:
    """It would guard on attributes that are only passed on, and follow a cycle among them for ever."""
    return value if is_a(value, Instance) else original(cls, value, *args, **kwargs)


def wrap_key(original: Original, key: object, vt: VariableTracker, *args: object, **kwargs: object) -> None:
    """Dynamo tells tensors, and trackers that it does not know, apart by identity alone."""
    for part in (parts := list(leaves([vt]))):
        if is_a(part, BoundMethod) or (is_a(part, Instance) and not hashes_by_identity(part.class_type)):
            break_graph(Cause.KEY, f"a {part.python_type().__name__} with its own __hash__ is a key")
    original(key, vt, *args, **kwargs)
    if instances := [part for part in parts if is_a(part, Instance)]:
        # Dynamo hashes a tensor by its fake value, and an instance may take another while it is a key.
        hashes = [vars(each).setdefault("first_hash", _hash_of(original, each)) for each in instances]
        vars(key)["lasting_hash"] = hashes[0] if unwrapped(vt) is instances[0] else hash(tuple(hashes))
        key.__class__ = _lasting_key()
    elif _is_mixed_enum(unwrapped(vt)) and is_ours_to_mend(Translator.current_tx(), wrap_key):
        key.__class__ = _enum_key()


def _is_mixed_enum(tracker: VariableTracker) -> bool:
    return isinstance(value := vars(tracker).get("value"), enum.Enum) and isinstance(value, (str, int))


@functools.cache
def _enum_key() -> type:
    """Such a member is equal to its value. Older releases hold that two keys of different types differ."""
    base: Any = key_wrapper()

    def is_equal(key: Any, other: Any) -> bool:
        value = vars(unwrapped(key.vt))["value"]
        return bool(base.__eq__(key, other)) or value == (constant_of(other.vt) if isinstance(other, base) else other)

    return type("EnumKey", (base,), {"__eq__": is_equal, "__hash__": base.__hash__})


def _hash_of(initialise: Original, tensor: VariableTracker) -> int:
    key: object = object.__new__(key_wrapper())
    initialise(key, tensor)
    return hash(key)


@functools.cache
def _lasting_key() -> type:
    return type("LastingKey", (key_wrapper(),), {"__hash__": lambda key: key.lasting_hash})


def _ask_own_bool(tx: Translator, _: Instruction) -> bool:
    """Dynamo breaks the graph at `if tensor:`, although a class's own `__bool__` need not read any value."""
    tested = look_at(tx.stack[-1])
    if is_a(tested, Instance) and is_overridden(tx, tested.class_type, "__bool__"):
        tx.stack[-1] = call_builtin(tx, bool, tested)
    return False


def _search_sequence(tx: Translator, instruction: Instruction) -> bool:
    """`x in [a, x]` is true by identity. Dynamo would compare the values, and answer with a tensor."""
    wanted = look_at(tx.stack[-2])
    items = sequence_items(tx.stack[-1].realize()) if is_a(wanted, Instance) else None
    place = next((index for index, item in enumerate(items or ()) if look_at(item) is wanted), None)
    if items is None or place is None:
        return False
    if place and not all(_compares_quietly(tx, item.realize()) for item in items[: place + 1]):
        return False
    tx.popn(2)
    tx.push(const(not instruction.argval))
    return True


def _compares_quietly(tx: Translator, item: VariableTracker) -> bool:
    """Whether `bool(item == other)` runs none of the user's code, and cannot raise."""
    if not is_tensor(item) or not all(type(size) is int and size == 1 for size in fake_of(item).shape):
        return False
    cls = item.python_type()
    return not has_own_torch_function(cls) and not any(is_overridden(tx, cls, name) for name in ("__eq__", "__bool__"))


def _spread_as_python_does(tx: Translator, _: Instruction) -> bool:
    """`[*x]` asks for the length too, as `tuple(x)` does."""
    if is_a(spread := look_at(tx.stack[-1]), Instance):
        tx.stack[-1] = call_builtin(tx, tuple, spread)
    return False


def precede_instructions(seams: Seams) -> None:
    for name in dis.opmap:
        if name.startswith("POP_JUMP") and name.endswith(("TRUE", "FALSE")):
            precede_instruction(seams, name, _ask_own_bool)
        if name == "IS_OP" or (name.startswith("POP_JUMP") and name.endswith("NONE")):
            precede_instruction(seams, name, compare_with_none)
    precede_instruction(seams, "STORE_ATTR", store_unread)
    precede_instruction(seams, "LOAD_ATTR", load_unread)
    precede_instruction(seams, "CONTAINS_OP", _search_sequence)
    precede_instruction(seams, "LIST_EXTEND", _spread_as_python_does)
