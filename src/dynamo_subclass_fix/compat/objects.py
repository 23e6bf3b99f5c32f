"""Ordinary Python objects within a trace."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable
from typing import Any

from torch._dynamo import variables
from torch._dynamo.side_effects import AttributeMutationNew
from torch._dynamo.source import AttrSource
from torch._dynamo.variables.base import VariableTracker

from dynamo_subclass_fix.compat.basics import Translator, const, pending_writes
from dynamo_subclass_fix.compat.guards import guard_instance_entry, guard_with
from dynamo_subclass_fix.compat.release import RELEASE
from dynamo_subclass_fix.compat.source_values import value_in
from dynamo_subclass_fix.compat.trackers import MUTATION_FIELD, builtin, is_a, lazy, pin, pinned, unwrapped
from dynamo_subclass_fix.patching.seams import Seams


def is_ordinary_object(tracker: VariableTracker) -> bool:
    return type(tracker).__name__ in ("UserDefinedObjectVariable", "FrozenDataClassVariable")


def is_new_object(tracker: VariableTracker) -> bool:
    """Whether traced code made this object, whose attributes are then in Dynamo's record of side effects alone."""
    return is_a(tracker, variables.UserDefinedObjectVariable) and isinstance(
        vars(tracker)[MUTATION_FIELD], AttributeMutationNew
    )


def new_object(tx: Translator, cls: type) -> VariableTracker:
    """`object.__new__(cls)`."""
    effects = tx.output.side_effects
    if RELEASE < (2, 7):
        return effects.track_object_new(pin(tx, cls), cls, variables.UserDefinedObjectVariable, {})
    extra = {"tx": tx} if "tx" in effects.track_new_user_defined_object.__code__.co_varnames else {}
    return effects.track_new_user_defined_object(builtin(tx, object), pinned(tx, cls), [], **extra)


def is_tracked(tx: Translator, tracker: VariableTracker) -> bool:
    """Whether Dynamo records writes to the attributes of this object, which existed before the call."""
    return tracker.source is not None and tx.output.side_effects.is_attribute_mutation(tracker)


def is_changed(tx: Translator, tracker: VariableTracker) -> bool:
    return vars(tracker)[MUTATION_FIELD] is not None and bool(tx.output.side_effects.is_modified(tracker))


def stored_values(tx: Translator) -> list[object]:
    """All that traced code has put into objects and containers which outlive it."""
    effects = tx.output.side_effects
    changed = [tracker for tracker in effects.id_to_variable.values() if is_changed(tx, tracker)]
    return [changed, list(effects.store_attr_mutations.values())]


def _slots(kind: type) -> dict[str, types.MemberDescriptorType]:
    members = (vars(base).items() for base in kind.__mro__ if "__slots__" in vars(base))
    return {name: raw for items in members for name, raw in items if isinstance(raw, types.MemberDescriptorType)}


def fields_of(value: object) -> dict[str, Any]:
    """What the object holds in its `__dict__` and its slots."""
    fields = dict(vars(value)) if type(value).__dictoffset__ else {}
    for name, slot in _slots(type(value)).items():
        with contextlib.suppress(AttributeError):  # an empty slot
            fields[name] = slot.__get__(value)
    return fields


def set_field(target: object, name: str, value: object) -> None:
    if name in (slots := _slots(type(target))):
        slots[name].__set__(target, value)
    else:
        vars(target)[name] = value


def attributes_of(tx: Translator, tracker: VariableTracker) -> dict[str, VariableTracker]:
    """The object's fields at this point of the trace."""
    found = {}
    if tracker.source is not None:
        fields = fields_of(tracker.value)
        names = list(fields)
        guard_with(tracker.source, lambda value: list(fields_of(value)) == names, lambda place: f"{place} has {names}")
        found = {name: lazy(value, AttrSource(tracker.source, name)) for name, value in fields.items()}
    found.update(pending_writes(tx, tracker))
    return {name: value for name, value in found.items() if not is_a(value, variables.DeletedVariable)}


def rehash_key(tx: Translator, tensor: VariableTracker) -> None:
    """Dynamo hashes a tensor by its fake value. After that has changed, mend the dicts and sets that it is a key of."""

    def rehash(tracker: VariableTracker) -> None:
        for name in ("items", "original_items"):
            table = vars(tracker).get(name)
            if isinstance(table, dict) and any(unwrapped(getattr(key, "vt", None)) is tensor for key in table):
                entries = [(type(key)(key.vt), value) for key, value in table.items()]
                table.clear()
                table.update(entries)

    effects, frames = tx.output.side_effects, []
    while tx is not None:
        frames.append((tx.stack, tx.symbolic_locals))
        tx = getattr(tx, "parent", None)
    VariableTracker.visit(rehash, (frames, effects.id_to_variable, list(effects.store_attr_mutations.values())))


def let_tensors_answer_hasattr(seams: Seams, is_wanted: Callable[[Any], bool]) -> None:
    """2.4 breaks the graph at `hasattr(tensor, name)`, with which overrides tell their own arguments from others."""

    def call_hasattr(original: Callable[..., Any], tensor: Any, tx: Translator, name: str) -> VariableTracker:
        if not is_wanted(tx.output):
            return original(tensor, tx, name)
        if hasattr(tensor.python_type(), name):
            return const(True)
        if name in (writes := pending_writes(tx, tensor)):
            return const(not is_a(writes[name], variables.DeletedVariable))
        if tensor.source is None:
            fake = tensor.as_proxy().node.meta["example_value"]
            return const(hasattr(fake, "__tensor_flatten__") and name in vars(fake))
        real = value_in(tx, tensor.source)
        guard_instance_entry(tensor.source, name, present=name in vars(real))
        return const(name in vars(real))

    if RELEASE < (2, 5):
        seams.wrap(variables.TensorVariable, "call_hasattr", call_hasattr, ("self", "tx", "name"))
