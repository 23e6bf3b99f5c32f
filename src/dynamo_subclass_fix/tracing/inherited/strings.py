"""Dynamo formats a string from what its fields hold before the graph or after it, and not at its own place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._dynamo.bytecode_transformation import Instruction
from torch._dynamo.variables import VariableTracker

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import proved_wrong
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.trackers import (
    Arguments,
    Keywords,
    Original,
    Translator,
    is_a,
    known_value,
    pending_writes,
    unwrapped,
)
from dynamo_subclass_fix.tracing.inherited.numbers import as_constant, is_symbol
from dynamo_subclass_fix.tracing.python.contents import constant_of, outliving, snapshot_of, within_reach
from dynamo_subclass_fix.tracing.python.objects import is_ordinary_object
from dynamo_subclass_fix.tracing.state import is_ours, is_ours_to_mend


def make_string(original: Callable[..., VariableTracker], cls: type, *given: Any) -> VariableTracker:
    """Wraps `StringFormatVariable.create`, which gives a constant or puts the work off until the graph has run."""
    tx, (args, kwargs) = Translator.current_tx(), given[-2:]
    _refuse_lost_message(tx, args)
    text = original(cls, *given)
    fields = list(within_reach(tx, [*args, *kwargs.values()]).values())
    before = snapshot_of(tx, fields)

    def is_kept_and_changed() -> bool:
        return is_ours(tx.output) and snapshot_of(tx, fields) != before and id(text) in outliving(tx.output.root_tx)

    is_stale = any(is_ordinary_object(each) and each.source and pending_writes(tx, each) for each in fields)
    is_late = is_a(text, cls) and proved_wrong(tx, cls, is_kept_and_changed)
    if is_late or (is_stale and is_ours_to_mend(tx, make_string)):
        break_graph(Cause.PYTHON_STATE, "a string is formatted from a value that the compiled code changes")
    return text


def format_field(original: Callable[..., None], tx: Translator, spec: VariableTracker, flags: int) -> None:
    """Wraps a field of an f-string. Dynamo would pad a number that varies as if it were text."""
    if known_value(spec.realize()) != "":
        _use_value(tx, -1)
    original(tx, spec, flags)


def format_by_value(original: Callable[..., None], tx: Translator, *args: object) -> None:
    """For any such field, old releases give the number itself in place of its text."""
    _use_value(tx, -1)
    original(tx, *args)


def precede_field(tx: Translator, instruction: Instruction) -> bool:
    """The same, where the field has no method of its own. Torch 2.4 gives the symbol's name."""
    _use_value(tx, -2 if (instruction.arg or 0) & 4 else -1)
    return False


def _use_value(tx: Translator, place: int) -> None:
    if is_symbol(tx.stack[place]) and is_ours_to_mend(tx, _use_value):
        tx.stack[place] = as_constant(tx, tx.stack[place])


def read_message(
    original: Original, builtin: Any, tx: Translator, args: Arguments, kwargs: Keywords
) -> VariableTracker:
    """For `str`, `repr` and `getattr`."""
    if builtin.fn is not getattr or constant_of(args[1]) == "args":
        _refuse_lost_message(tx, args[:1])
    return original(builtin, tx, args, kwargs)


def _refuse_lost_message(tx: Translator, trackers: Arguments) -> None:
    """Where Dynamo raises an error in Python's stead, it leaves the message out. That of a KeyError it gets wrong."""
    errors = (each for each in map(unwrapped, trackers) if type(each).__name__ == "ExceptionVariable")
    is_lost = any(not vars(each)["args"] or vars(each)["exc_type"] is KeyError for each in errors)
    if is_lost and is_ours_to_mend(tx, _refuse_lost_message):
        break_graph(Cause.PYTHON_STATE, "the message of a caught error is read")
