"""A number that varies is a symbol to Dynamo, which gets some of Python's operations on one wrong."""

from __future__ import annotations

from typing import Any

from torch._dynamo.bytecode_transformation import Instruction
from torch._dynamo.variables import RangeVariable, SliceVariable, SymNodeVariable, VariableTracker

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.trackers import (
    Arguments,
    Keywords,
    Original,
    Translator,
    call_builtin,
    const,
    is_a,
    sequence_items,
    unread_type,
    unwrapped,
)
from dynamo_subclass_fix.tracing.python.contents import kind_of
from dynamo_subclass_fix.tracing.state import is_ours_to_mend


def is_symbol(tracker: VariableTracker) -> bool:
    """One whose value in this call is known."""
    return is_a(tracker := tracker.realize(), SymNodeVariable) and tracker.sym_num.node.hint is not None


def as_constant(tx: Translator, tracker: VariableTracker) -> VariableTracker:
    """This guards on a symbol's value."""
    symbol: Any = tracker.realize()
    return const(symbol.evaluate_expr(tx.output)) if is_symbol(symbol) else tracker


def _number_type(tracker: VariableTracker) -> type | None:
    """Without a guard on a value that has not been read."""
    if (kind := unread_type(tracker := unwrapped(tracker))) is None:
        kind = tracker.sym_num.node.pytype if is_a(tracker, SymNodeVariable) else type(vars(tracker).get("value"))
    return kind if kind in (int, float) else None


def _needs_values(function: object, args: Arguments) -> bool:
    if function is round:
        return len(args) == 2 and all(map(_number_type, args))
    if function is min or function is max:  # The result has the type of the one that wins.
        return {int, float} <= set(map(_number_type, args))
    # Each repeat of a list's item is the same object.
    return any(kind_of(each) is list and any(map(kind_of, sequence_items(each.realize()) or ())) for each in args)


def compute(original: Original, builtin: Any, tx: Translator, args: Arguments, kwargs: Keywords) -> VariableTracker:
    """For `round`, `min`, `max` and `*`."""
    if _needs_values(builtin.fn, args) and is_ours_to_mend(tx, compute):
        args = [as_constant(tx, each) for each in args]
        if builtin.fn is round and all(each.is_python_constant() for each in args):  # Torch 2.6 keeps one digit.
            return const(round(*(each.as_python_constant() for each in args)))
    return original(builtin, tx, args, kwargs)


def compare_identities(tx: Translator, _: Instruction) -> bool:
    """Precedes `is`, for which Dynamo compares two symbols."""
    pair = tx.stack[-2:]
    if all(map(_number_type, pair)) and any(map(is_symbol, pair)) and is_ours_to_mend(tx, compare_identities):
        tx.stack[-2:] = [as_constant(tx, each) for each in pair]
    return False


def index_range(original: Original, builtin: Any, tx: Translator, args: Any, kwargs: Keywords) -> VariableTracker:
    """Torch 2.4 takes the item or the slice from a range's three bounds, and later releases fail on a symbol."""
    if not (is_a(args[0], RangeVariable) and is_ours_to_mend(tx, index_range)):
        return original(builtin, tx, args, kwargs)

    def values(*trackers: VariableTracker) -> list[Any]:
        return [as_constant(tx, each).as_python_constant() for each in trackers]

    whole = range(*values(*args[0].items))
    if not is_a(args[1], SliceVariable):
        if not -len(whole) <= (index := values(args[1])[0]) < len(whole):
            break_graph(Cause.FAILS_IN_EAGER, f"{whole} has no item {index}")
        return const(whole[index])
    part = whole[slice(*values(*args[1].items))]
    return call_builtin(tx, range, *map(const, (part.start, part.stop, part.step)))
