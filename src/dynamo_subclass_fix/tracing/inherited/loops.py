"""Dynamo iterates over a copy of a dictionary or a set. Python sees new values, and raises if the size changes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from torch._dynamo.bytecode_transformation import Instruction
from torch._dynamo.variables import VariableTracker

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import Note, proved_wrong
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.trackers import (
    Arguments,
    Keywords,
    Translator,
    is_unrealised,
    known_value,
    unwrapped,
)
from dynamo_subclass_fix.tracing.inherited.iteration import step_by_step
from dynamo_subclass_fix.tracing.python.objects import is_changed
from dynamo_subclass_fix.tracing.state import is_ours, is_ours_to_mend


class _Copy:
    def __init__(self, table: Any, has_values: bool) -> None:
        self._table, self._has_values, self._entries, self._read = table, has_values, list(table.items.items()), 0
        #: Whether each step takes the next entry. If not, any entry may be the next.
        self.is_in_step = True
        self.is_outdated = False

    def step(self, tx: Translator) -> None:
        now, self._read = self._table.items, self._read + 1
        if self.is_in_step:
            entries = self._entries[self._read - 1 : self._read]
        else:
            entries = self._entries if is_changed(tx, self._table) else []
        self.is_outdated |= len(now) != len(self._entries) or not all(self._stays(*entry) for entry in entries)

    def _stays(self, key: object, value: VariableTracker) -> bool:
        now = self._table.items
        return key in now and (not self._has_values or unwrapped(now[key]) is unwrapped(value))


#: By id, each iterator with the copies that it reads. It is held so that its id is not used again.
_READERS: Note[dict[int, tuple[VariableTracker, list[_Copy]]]] = Note("readers of copies", dict)
#: Likewise, each tuple that older releases give as `items()`, with its dictionary.
ITEMS: Note[dict[int, tuple[VariableTracker, VariableTracker]]] = Note("tuples of items", dict)


def _table_of(tx: Translator, tracker: VariableTracker) -> VariableTracker | None:
    """The dictionary or the set that it is, or is a view of."""
    if is_unrealised(tracker) or not isinstance(tracker, VariableTracker):
        return None
    table = ITEMS.of(tx.output).get(id(tracker), (tracker, vars(tracker).get("dv_dict", tracker)))[1]
    return table if isinstance(vars(table).get("items"), dict) else None


def _copies_read_by(tx: Translator, tracker: VariableTracker) -> list[_Copy]:
    if known := _READERS.of(tx.output).get(id(tracker := unwrapped(tracker))):
        return known[1]
    if (table := _table_of(tx, tracker)) is None:
        return []
    return [_Copy(table, has_values=table is not tracker and getattr(tracker, "kv", None) != "keys")]


def _note_reader(tx: Translator, copies: list[_Copy]) -> None:
    if copies:
        _READERS.of(tx.output)[id(tx.stack[-1])] = tx.stack[-1], copies


def make_reader(
    original: Callable[..., None], tx: Translator, callee: VariableTracker, args: Arguments, kwargs: Keywords
) -> None:
    """Wraps each call, for the functions that make an iterator over their arguments, and for `next`."""
    readers = _READERS.of(tx.output)
    is_given_one = any(id(each) in readers or _table_of(tx, each) is not None for each in map(unwrapped, args))
    function = known_value(callee.realize()) if is_given_one else None
    if function is next:
        _step(tx, args[0])
    original(tx, callee, args, kwargs)
    if function is iter or function is reversed or (callable(function) and step_by_step(function)):
        copies = [copy for each in args for copy in _copies_read_by(tx, each)]
        for copy in copies:
            copy.is_in_step &= function in (iter, enumerate, zip, map)
        _note_reader(tx, copies)
        # A break at `next` would hand on the copy.
        if proved_wrong(tx, make_reader, lambda: is_ours(tx.output) and any(copy.is_outdated for copy in copies)):
            _refuse()


def start_loop(original: Callable[..., None], tx: Translator, instruction: Instruction) -> None:
    source = tx.stack[-1]
    original(tx, instruction)
    _note_reader(tx, _copies_read_by(tx, source))


def precede_step(tx: Translator, _: Instruction) -> bool:
    if any(copy.is_outdated for copy in _step(tx, tx.stack[-1])) and is_ours_to_mend(tx, precede_step):
        _refuse()
    return False


def _step(tx: Translator, iterator: VariableTracker) -> list[_Copy]:
    _, copies = _READERS.of(tx.output).get(id(iterator), (iterator, []))
    for copy in copies:
        copy.step(tx)
    return copies


def _refuse() -> NoReturn:
    break_graph(Cause.PYTHON_STATE, "a dictionary or a set changes while it is being read")
