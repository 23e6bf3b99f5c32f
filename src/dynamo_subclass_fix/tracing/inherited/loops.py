"""Dynamo loops over a copy of a dictionary or a set. Python sees new values, and raises if the size changes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._dynamo.bytecode_transformation import Instruction
from torch._dynamo.variables import VariableTracker

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import Note
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.trackers import (
    Arguments,
    Keywords,
    Translator,
    is_unrealised,
    known_value,
    unwrapped,
)
from dynamo_subclass_fix.tracing.state import is_ours_to_mend


class _Copy:
    def __init__(self, table: Any, has_values: bool) -> None:
        self._table, self._has_values, self._size = table, has_values, len(table.items)
        self._entries = iter(list(table.items.items()))

    def is_next_outdated(self) -> bool:
        now = self._table.items
        if len(now) != self._size or (entry := next(self._entries, None)) is None:
            return len(now) != self._size
        key, value = entry
        return key not in now or (self._has_values and unwrapped(now[key]) is not unwrapped(value))


#: By id, each view or iterator with the copies that it reads. It is held so that its id is not used again.
_READERS: Note[dict[int, tuple[VariableTracker, list[_Copy]]]] = Note("readers of copies", dict)


def _table_of(tracker: VariableTracker) -> VariableTracker | None:
    """The dictionary or the set that it is, or is a view of."""
    if is_unrealised(tracker):
        return None
    table = vars(tracker).get("dv_dict", tracker)
    return table if isinstance(vars(table).get("items"), dict) else None


def _copies_read_by(tx: Translator, tracker: VariableTracker) -> list[_Copy]:
    tracker = unwrapped(tracker)
    if known := _READERS.of(tx.output).get(id(tracker)):
        return known[1]
    if (table := _table_of(tracker)) is None:
        return []
    return [_Copy(table, has_values=table is not tracker and getattr(tracker, "kv", None) != "keys")]


def _note_reader(tx: Translator, copies: list[_Copy]) -> None:
    if copies:
        _READERS.of(tx.output)[id(tx.stack[-1])] = tx.stack[-1], copies


def make_reader(
    original: Callable[..., None], tx: Translator, callee: VariableTracker, args: Arguments, kwargs: Keywords
) -> None:
    """Wraps each call, for the iterators that take one item from each argument at a time."""
    original(tx, callee, args, kwargs)
    is_given_one = any(
        id(each) in _READERS.of(tx.output) or _table_of(each) is not None for each in map(unwrapped, args)
    )
    if is_given_one and any(known_value(callee.realize()) is each for each in (enumerate, zip, iter)):
        _note_reader(tx, [copy for each in args for copy in _copies_read_by(tx, each)])


def note_items(tx: Translator, items: VariableTracker, table: VariableTracker) -> None:
    """For the tuple that older releases give as `items()`."""
    if _table_of(table) is not None:
        _READERS.of(tx.output)[id(items)] = items, [_Copy(table, has_values=True)]


def start_loop(original: Callable[..., None], tx: Translator, instruction: Instruction) -> None:
    source = tx.stack[-1]
    original(tx, instruction)
    _note_reader(tx, _copies_read_by(tx, source))


def check_step(tx: Translator, _: Instruction) -> bool:
    known = _READERS.of(tx.output).get(id(tx.stack[-1]))
    if known and any(copy.is_next_outdated() for copy in known[1]) and is_ours_to_mend(tx, check_step):
        break_graph(Cause.PYTHON_STATE, "a loop changes the dictionary or the set that it runs over")
    return False
