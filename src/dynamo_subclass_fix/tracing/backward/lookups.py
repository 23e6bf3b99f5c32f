"""Numbers and tensors that a backward looks up in globals, dictionaries and ordinary objects, such as a loss scale.

Eager looks them up when that pass runs, and we while the forward pass is traced.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo.source import AttrSource, GlobalSource, Source
from torch._dynamo.variables.base import VariableTracker

from dynamo_subclass_fix.torch_api.compilation import Note
from dynamo_subclass_fix.torch_api.sources import is_in_frame, is_one_item, key_of
from dynamo_subclass_fix.torch_api.tensors import has_values_of, leaves_of
from dynamo_subclass_fix.torch_api.trackers import Translator, pending_writes, pin
from dynamo_subclass_fix.tracing.backward.assumptions import Check, changed
from dynamo_subclass_fix.tracing.boundary.journal import assume
from dynamo_subclass_fix.tracing.state import is_under_an_instance

_NUMBERS = (int, float, bool)
#: Where the backward that is being traced has found them.
_CURRENT: Note[set[Source] | None] = Note("lookups of this backward", lambda: None)
_ALL: Note[dict[Source, None]] = Note("lookups of backwards", dict)


@contextlib.contextmanager
def noting_lookups(tx: Translator, context: VariableTracker | None) -> Iterator[None]:
    """What the forward has put on its context was looked up then, even if only the backward examines it."""
    outer, found, captured = _CURRENT.peek(tx.output), set[Source](), set[Source | None]()
    if context is None:
        yield
        return
    VariableTracker.visit(lambda held: captured.add(held.source), list(pending_writes(tx, context).values()))
    _CURRENT.set(tx.output, found)
    try:
        yield
    finally:
        _CURRENT.set(tx.output, outer)
    _ALL.of(tx.output).update(dict.fromkeys(found - captured))


def note_lookup(tx: Translator, source: Source, value: object) -> None:
    if (type(value) in _NUMBERS or issubclass(type(value), Tensor)) and (found := _CURRENT.peek(tx.output)) is not None:
        found.add(source)


class _EntryStays(NamedTuple):
    is_attribute: bool
    key: Any

    def __call__(self, holder: Any) -> Check:
        # An object may hold a result, and so close a cycle through its `grad_fn`, which no collection breaks.
        find = weakref.ref(holder) if type(holder).__weakrefoffset__ else lambda: holder
        before = self._entry(holder)

        def check() -> str | None:
            stays = (alive := find()) is None or _is_equal(before, self._entry(alive))
            return None if stays else changed(f"`{self.key}`, which a backward reads,")

        return check

    def _entry(self, holder: Any) -> object:
        if self.is_attribute:  # A tensor's properties, such as `data`, give a new object each time.
            return vars(holder).get(self.key) if isinstance(holder, Tensor) else getattr(holder, self.key, None)
        with contextlib.suppress(LookupError):
            return holder[self.key]
        return None


def _is_equal(before: object, now: object) -> bool:
    """Offloading and sharding put back another tensor with the same values."""
    if before is now or not (isinstance(before, Tensor) and isinstance(now, Tensor)):
        return type(before) is type(now) and (before is now or before == now)
    with torch._C.DisableTorchFunction():
        return all(map(has_values_of, leaves_of(before), leaves_of(now)))


def assume_lookups_stay(tx: Translator) -> None:
    """Call this when the graph ends. What lies under an instance is checked with its other attributes."""
    for source in _ALL.peek(tx.output) or ():
        if type(source) is GlobalSource:
            assume(tx, _EntryStays(False, source.global_name), pin(tx, tx.output.global_scope))
        elif is_in_frame(source) and not is_under_an_instance(tx.output, source):
            if type(source) is AttrSource:
                assume(tx, _EntryStays(True, source.member), source.base)
            elif is_one_item(source):
                assume(tx, _EntryStays(False, key_of(tx, source)), vars(source)["base"])
