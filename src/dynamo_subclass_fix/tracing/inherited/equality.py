"""What is equal to what, and so which key is found and in which order a set gives its items."""

from __future__ import annotations

import collections
import operator
import types
from typing import Any

from torch._dynamo.bytecode_transformation import Instruction
from torch._dynamo.variables import VariableTracker
from torch._dynamo.variables.builder import SetVariable

from dynamo_subclass_fix.torch_api.trackers import (
    Arguments,
    Keywords,
    Original,
    Translator,
    call_builtin,
    call_pinned,
    const,
    is_a,
    sequence_items,
    unread_type,
    unwrapped,
)
from dynamo_subclass_fix.tracing.classes import find_in_mro
from dynamo_subclass_fix.tracing.python.contents import constant_of, kind_of
from dynamo_subclass_fix.tracing.python.objects import is_ordinary_object
from dynamo_subclass_fix.tracing.state import is_ours_to_mend


def compare(original: Original, builtin: Any, tx: Translator, args: Arguments, kwargs: Keywords) -> VariableTracker:
    """For `==` and `!=`."""
    kinds = list(map(kind_of, args))
    is_mixed = list in kinds and any(kind is None and _is_a_tuple(each) for kind, each in zip(kinds, args))
    if is_mixed and is_ours_to_mend(tx, compare):
        for each in args:
            each.realize()  # That guards on its type.
        return const(builtin.fn is operator.ne)
    if kinds == [collections.OrderedDict] * 2 and is_ours_to_mend(tx, compare):
        args = [call_pinned(tx, _pairs_of, each) for each in args]
    elif builtin.fn is operator.ne and _negates_its_equality(args[0]) and is_ours_to_mend(tx, compare):
        return call_builtin(tx, operator.not_, call_builtin(tx, operator.eq, *args))
    return original(builtin, tx, args, kwargs)


def _is_a_tuple(tracker: VariableTracker) -> bool:
    return sequence_items(tracker.realize()) is not None and issubclass(tracker.python_type(), tuple)


def _pairs_of(table: dict[object, object]) -> list[tuple[object, object]]:
    return list(table.items())


def _negates_its_equality(tracker: VariableTracker) -> bool:
    tracker = unwrapped(tracker)
    kind = unread_type(tracker) or (tracker.python_type() if is_ordinary_object(tracker) else object)
    equal, unequal = (find_in_mro(kind, name) for name in ("__eq__", "__ne__"))
    return isinstance(equal, types.FunctionType) and unequal is object.__ne__


def order_as_python_does(tx: Translator, tracker: VariableTracker) -> None:
    """Dynamo keeps a set's items as they were added. Programs rely on Python's order for indices, which it sorts."""
    if not is_a(found := unwrapped(tracker), SetVariable) or found.source is not None or found.python_type() is not set:
        return
    if all(type(constant_of(key.vt)) is int for key in found.items):
        keys = {constant_of(key.vt): key for key in found.items}
        order = list(set(iter(keys)))  # Given a dictionary, `set` would choose another size for its table.
        if order != list(keys) and is_ours_to_mend(tx, order_as_python_does):
            found.items = {keys[value]: found.items[keys[value]] for value in order}


def order_top(tx: Translator, _: Instruction) -> bool:
    """Precedes an instruction that iterates."""
    order_as_python_does(tx, tx.stack[-1])
    return False
