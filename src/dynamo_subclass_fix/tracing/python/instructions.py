"""Bytecode instructions that Dynamo handles without asking a tracker."""

from __future__ import annotations

import dis
from typing import Any

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.bytecode import precede_instruction
from dynamo_subclass_fix.torch_api.trackers import Translator, call_builtin, const, is_a, sequence_items
from dynamo_subclass_fix.tracing.classes import has_own_torch_function
from dynamo_subclass_fix.tracing.python.class_lookup import is_overridden
from dynamo_subclass_fix.tracing.trackers import Instance, fake_of, is_tensor, look_at


def _ask_own_bool(tx: Translator, _: Any) -> bool:
    """Dynamo breaks the graph at `if tensor:`, although a class's own `__bool__` need not read any value."""
    tested = look_at(tx.stack[-1])
    if is_a(tested, Instance) and is_overridden(tx, tested.class_type, "__bool__"):
        tx.stack[-1] = call_builtin(tx, bool, tested)
    return False


def _search_sequence(tx: Translator, instruction: Any) -> bool:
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


def _compares_quietly(tx: Translator, item: Any) -> bool:
    """Whether `bool(item == other)` runs none of the user's code, and cannot raise."""
    if not is_tensor(item) or not all(type(size) is int and size == 1 for size in fake_of(item).shape):
        return False
    cls = item.python_type()
    return not has_own_torch_function(cls) and not any(is_overridden(tx, cls, name) for name in ("__eq__", "__bool__"))


def precede_instructions(seams: Seams) -> None:
    for name in dis.opmap:
        if name.startswith("POP_JUMP") and name.endswith(("TRUE", "FALSE")):
            precede_instruction(seams, name, _ask_own_bool)
    precede_instruction(seams, "CONTAINS_OP", _search_sequence)
