"""Numbers, strings and tensors that a backward looks up in globals, dictionaries and objects, such as a loss scale.

Eager looks them up when that pass runs, and we while the forward pass is traced.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo.source import AttrSource, GlobalSource, NNModuleSource, Source
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import ConstantVariable, SymNodeVariable, TensorVariable, VariableTracker

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.compilation import Note
from dynamo_subclass_fix.torch_api.sources import chain_of, is_in_frame, is_one_item, key_of
from dynamo_subclass_fix.torch_api.tensors import has_values_of, leaves_of
from dynamo_subclass_fix.torch_api.trackers import (
    Translator,
    is_a,
    is_unrealised,
    pending_writes,
    pin,
    unrealised_value,
)
from dynamo_subclass_fix.tracing.backward.assumptions import Check, changed
from dynamo_subclass_fix.tracing.boundary.journal import assume
from dynamo_subclass_fix.tracing.state import is_under_an_instance

_VALUES = (int, float, bool, str, type(None))
#: Where the backward that is being traced has found them, if the forward pass has not examined them.
_CURRENT: Note[set[Source] | None] = Note("lookups of this backward", lambda: None)
_ALL: Note[dict[Source, None]] = Note("lookups of backwards", dict)


@contextlib.contextmanager
def noting_lookups(tx: Translator, context: VariableTracker | None) -> Iterator[None]:
    """What the forward has put on its context was looked up then, even if only the backward examines it.

    A hook has no context. What it has captured cannot be told apart, so only its own instructions count.
    """
    outer, found, captured = _CURRENT.peek(tx.output), set[Source](), set[Source | None]()
    held = [] if context is None else list(pending_writes(tx, context).values())
    VariableTracker.visit(lambda each: captured.add(each.source), held)
    watch = Seams()  # It would slow down all other tracing if it stayed.
    watch.wrap(InstructionTranslatorBase, "step", _note_step)
    watch.commit()
    _CURRENT.set(tx.output, None if context is None else found)
    try:
        yield
    finally:
        _CURRENT.set(tx.output, outer)
        watch.revert()
    _ALL.of(tx.output).update(dict.fromkeys(found - captured))


def note_lookup(tx: Translator, source: Source, value: object) -> None:
    if _is_watched(type(value)) and (found := _CURRENT.peek(tx.output)) is not None:
        found.add(source)


def _is_watched(kind: type) -> bool:
    return kind in _VALUES or issubclass(kind, Tensor)


def _note_step(original: Callable[[Translator], object], tx: Translator) -> object:
    """Dynamo examines a value once, so only the instruction shows that the backward has looked it up again."""
    before, outcome = list(tx.stack), original(tx)
    if not tx.stack or (found := tx.stack[-1]) is None or found.source is None:
        return outcome
    operands = [each for each in before[len(tx.stack) - 1 :] if each is not None]
    holders = {vars(each.unwrap()).get("obj", each).source for each in operands}  # A method stands for its receiver.
    is_looked_up = not holders.isdisjoint(list(chain_of(found.source))[1:])
    if is_looked_up or tx.current_instruction.opname == "LOAD_GLOBAL":
        is_simple = is_a(found.unwrap(), (ConstantVariable, SymNodeVariable, TensorVariable))
        if is_simple or (is_unrealised(found) and _is_watched(type(unrealised_value(found)))):
            _ALL.of(tx.output)[found.source] = None
    return outcome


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
    for found in _ALL.peek(tx.output) or ():
        source = next(each for each in chain_of(found) if not isinstance(each, NNModuleSource))
        if type(source) is GlobalSource:
            assume(tx, _EntryStays(False, source.global_name), pin(tx, tx.output.global_scope))
        elif is_in_frame(source) and not is_under_an_instance(tx.output, source):
            if isinstance(source, AttrSource):
                assume(tx, _EntryStays(True, source.member), source.base)
            elif is_one_item(source):
                assume(tx, _EntryStays(False, key_of(tx, source)), vars(source)["base"])
