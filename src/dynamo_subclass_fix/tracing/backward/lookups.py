"""What a backward looks up in globals, dictionaries and objects, such as a loss scale.

Eager looks them up when that pass runs, and we while the forward pass is traced.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor
from torch._dynamo.source import AttrSource, GlobalSource, Source
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import (
    ConstDictVariable,
    ListVariable,
    TensorVariable,
    UserFunctionVariable,
    VariableTracker,
)

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import Note, is_fullgraph, proved_wrong
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.sources import chain_of, is_in_frame, step_of, value_in, without_module_slices
from dynamo_subclass_fix.torch_api.tensors import has_history, has_values_of, leaves_of
from dynamo_subclass_fix.torch_api.trackers import (
    MUTATION_FIELD,
    TRACKS_EVERY_CELL,
    Translator,
    dict_items,
    is_a,
    is_unrealised,
    known_value,
    pending_writes,
    pin,
    unrealised_value,
    unwrapped,
)
from dynamo_subclass_fix.tracing.backward.assumptions import Check, Path, Paths, Question, changed, likeness_test
from dynamo_subclass_fix.tracing.boundary.journal import assume
from dynamo_subclass_fix.tracing.classes import find_in_mro
from dynamo_subclass_fix.tracing.python.objects import is_changed
from dynamo_subclass_fix.tracing.state import follows_an_instance, is_under_an_instance
from dynamo_subclass_fix.tracing.watching import watching

#: Where the backward that is being traced has had Dynamo examine a value for the first time.
_CURRENT: Note[set[Source] | None] = Note("lookups of this backward", lambda: None)
#: Each place, which may lie some steps beyond a source, with the tracker of what was found there if there is one.
Places = dict[tuple[Source, Path], Optional[VariableTracker]]
#: Makes, from the value that a place has after the forward pass, the test of what it has when backward starts.
TestMaker = Callable[[Any], Callable[[object], bool]]
_ALL: Note[Places] = Note("lookups of backwards", dict)
_CONTAINERS = (ConstDictVariable, ListVariable)


@contextlib.contextmanager
def noting_lookups(tx: Translator, context: VariableTracker | None) -> Iterator[None]:
    """What the forward has put on its context was looked up then, even if only the backward examines it.

    A hook has no context. What it has captured cannot be told apart, so only its own instructions count.
    """
    outer, found, captured = _CURRENT.peek(tx.output), set[Source](), set[Optional[Source]]()
    held = [] if context is None else list(pending_writes(tx, context).values())
    VariableTracker.visit(lambda each: captured.add(each.source), held)
    _CURRENT.set(tx.output, None if context is None else found)
    try:
        with watching(InstructionTranslatorBase, "step", _note_step):
            yield
    finally:
        _CURRENT.set(tx.output, outer)
    _ALL.of(tx.output).update({(source, ()): None for source in found - captured})


def note_lookup(tx: Translator, source: Source, value: object) -> None:
    is_watched = type(value) in (int, float, bool) or issubclass(type(value), Tensor)
    if is_watched and (found := _CURRENT.peek(tx.output)) is not None:
        found.add(source)


def _note_step(original: Callable[[Translator], object], tx: Translator) -> object:
    """Dynamo examines a value once, so only the instruction shows that the backward has looked it up again."""
    before, outcome = list(tx.stack), original(tx)
    opname, name, places = tx.current_instruction.opname, tx.current_instruction.argval, _ALL.of(tx.output)
    if not tx.stack or not opname.startswith(("LOAD_", "BINARY_", "CALL", "CONTAINS")):
        return outcome
    is_attribute = opname in ("LOAD_ATTR", "LOAD_METHOD")  # These may push two items for the one that they take.
    operands = [unwrapped(each) for each in before[-1 if is_attribute else len(tx.stack) - 1 :] if each is not None]
    if opname.startswith("CALL"):
        if any(type(each) is UserFunctionVariable for each in operands[:2]):  # Its own instructions were watched.
            return outcome
        operands = list(map(receiver_of, operands))
    holders = [each for each in operands if each.source is not None and not is_unrealised(each)]
    if is_attribute and holders:
        _refuse_if_written(tx, holders[0], lambda: pending_writes(tx, holders[0]).get(name))
        if is_stored(holders[0], name):
            places[holders[0].source, ((True, name),)] = found = tx.stack[-1]
            # A module keeps a buffer that is assigned in a table, and not among its attributes.
            is_made = is_a(found := unwrapped(found), TensorVariable) and found.source is None
            refuse_if(tx, holders[0], lambda: is_made and not is_fullgraph(tx))
    elif opname == "LOAD_DEREF":
        _note_cell(tx, name)
    elif opname == "LOAD_GLOBAL":
        _refuse_if_written(tx, None, lambda: tx.symbolic_globals.get(name))
        if (found := tx.stack[-1]) is not None and found.source is not None:
            places[found.source, ()] = found
    else:
        values = (unrealised_value(each) if is_unrealised(each) else vars(each).get("value") for each in operands)
        keys = [value for value in values if isinstance(value, (int, str))]
        for holder in holders:
            _note_use(tx, holder, keys)
    return outcome


def is_set_behind_its_cell(tx: Translator, name: str, found: VariableTracker) -> bool:
    """Old releases give a function the value of a variable, and not its cell, until something sets it."""
    root, source = tx.output.root_tx, found.source
    if name in root.f_code.co_freevars and any(
        i.opname == "STORE_DEREF" and i.argval == name for i in root.instructions
    ):
        return True
    is_of_a_cell = isinstance(source, AttrSource) and source.member == "cell_contents" and is_in_frame(source)
    return is_of_a_cell and value_in(tx, vars(source)["base"]) in tx.output.side_effects


def cell_of(tx: Translator, name: str) -> VariableTracker | None:
    cell = vars(tx).get("closure_cells", {}).get(name) or tx.symbolic_locals.get(name)
    return cell if "Cell" in type(cell).__name__ else None


def source_of_cell(cell: VariableTracker) -> Source | None:
    """Old releases keep it with the record of the cell's changes."""
    return cell.source or getattr(vars(cell)[MUTATION_FIELD], "source", None)


def _note_cell(tx: Translator, name: str) -> None:
    if (cell := cell_of(tx, name)) is None:
        if not TRACKS_EVERY_CELL:
            found = tx.stack[-1]
            refuse_if(tx, None, lambda: is_set_behind_its_cell(tx, name, found))
        return
    if (source := source_of_cell(cell)) is not None:
        _refuse_if_written(tx, None, lambda: pending_writes(tx, cell).get("cell_contents"))
        if pending_writes(tx, cell):
            _ALL.of(tx.output)[source, ((True, "cell_contents"),)] = None


def receiver_of(tracker: VariableTracker) -> VariableTracker:
    """That of a bound method, under the names that releases give it. Anything else stands for itself."""
    receiver = vars(tracker).get("obj", vars(tracker).get("im_self", tracker))
    return unwrapped(receiver) if issubclass(type(receiver), VariableTracker) else tracker


def _note_use(tx: Translator, holder: VariableTracker, keys: list[int | str]) -> None:
    """As by a subscript, `in`, `get`, `len` or `getattr`, which may find nothing."""
    places, is_container = _ALL.of(tx.output), is_a(holder, _CONTAINERS)
    if is_container:
        before = _items_of(holder, keys)
        is_fixed = is_fullgraph(tx)
        refuse_if(tx, holder, lambda: _items_of(holder, keys) != before if is_fixed else is_changed(tx, holder))
    if is_container or vars(holder).get("value") is os.environ:
        paths: list[Path] = [((False, key),) for key in keys]
        paths += [] if keys else [()]
    else:
        paths = [((True, key),) for key in keys if isinstance(key, str) and is_stored(holder, key)]
    places.update({(holder.source, path): tx.stack[-1] for path in paths})


def _items_of(container: VariableTracker, keys: list[int | str]) -> list[object]:
    if not is_a(container, ConstDictVariable):
        return list(map(id, vars(container)["items"]))
    return [id(item) for key, item in dict_items(container) if not keys or known_value(key.realize()) in keys]


def is_stored(holder: VariableTracker, name: str) -> bool:
    """Whether no method or property gives the attribute. The instructions of these are watched in their turn."""
    member = find_in_mro(type(vars(holder).get("value")), name)
    is_computed = hasattr(type(member), "__get__") and not inspect.ismemberdescriptor(member)
    return name.isidentifier() and not is_computed and not is_a(holder, (TensorVariable, *_CONTAINERS))


def _refuse_if_written(tx: Translator, holder: VariableTracker | None, last_write: Callable[[], object]) -> None:
    """Each call changes it for the earlier ones too, whose backward passes may yet be pending.

    Where the graph cannot break, that is checked for when the pass starts. A write after the lookup is refused.
    """
    allowed = last_write() if is_fullgraph(tx) else None
    refuse_if(tx, holder, lambda: last_write() is not allowed)


def refuse_if(
    tx: Translator, holder: VariableTracker | None, is_written: Callable[[], bool], setting: str = ""
) -> None:
    """`setting` says what the body of a checkpoint has looked up, if it is no backward that has."""
    if holder is not None and is_under_an_instance(tx.output, holder.source):
        return
    if proved_wrong(tx, refuse_if, lambda: follows_an_instance(tx.output) and is_written()):
        if setting:
            happened = f"{setting} changes after a checkpoint has read it, and eager recomputes with the new value"
            break_graph(Cause.RECOMPUTED, happened, "Pass it to `checkpoint` as an argument")
        break_graph(Cause.BACKWARD_READS_CHANGE, "a backward looks up something that the compiled code also changes")


class _PathsStay(NamedTuple):
    paths: Paths
    make_test: TestMaker

    def __call__(self, root: Any) -> Check:
        # An object may hold a result, and so close a cycle through its `grad_fn`, which no collection breaks.
        find = weakref.ref(root) if type(root).__weakrefoffset__ else lambda: root
        tests = list(map(self.make_test, self.paths.follow(root)))

        def check() -> str | None:
            values = () if (alive := find()) is None else self.paths.follow(alive)
            wrong = next((path for path, test, now in zip(self.paths.paths, tests, values) if not test(now)), None)
            return None if wrong is None else changed(f"{_label(wrong)}, which a backward reads,")

        return check


def _label(path: Path) -> str:
    keys = [key for _, key in path if type(key) is not Question]
    return f"`{keys[-1]}`" if keys and keys[-1] != "cell_contents" else "a variable"


def _test_for(before: object) -> Callable[[object], bool]:
    if type(before) is tuple:
        tests = list(map(_test_for, before))
        return lambda now: type(now) is tuple and len(now) == len(tests) and all(t(n) for t, n in zip(tests, now))
    if not isinstance(before, Tensor):
        return likeness_test(before)
    with torch._C.DisableTorchFunction():  # It may be a result, and so close a cycle through its `grad_fn`.
        before = Tensor.detach(before) if has_history(before) else before

    def has_its_values(now: object) -> bool:
        """Offloading and sharding put back another tensor with the same values."""
        with torch._C.DisableTorchFunction():
            return now is before or (
                isinstance(now, Tensor) and all(map(has_values_of, leaves_of(before), leaves_of(now)))
            )

    return has_its_values


def _way_to(tx: Translator, source: Source, path: Path) -> tuple[Source | None, Path]:
    """The farthest source from which attributes and items lead there. None stands for the frame's globals."""
    for place in chain_of(without_module_slices(source)):
        if type(place) is GlobalSource:
            return None, ((False, place.global_name), *path)
        if (step := step_of(tx, place)) is None:
            break
        path = (*step, *path)
    return place, path


def assume_lookups_stay(tx: Translator) -> None:
    """Call this when the graph ends."""
    assume_places_stay(tx, _ALL.peek(tx.output) or {}, _test_for)


def assume_paths_stay(tx: Translator, holder: VariableTracker, paths: list[Path]) -> None:
    assume(tx, _PathsStay(Paths(paths), _test_for), holder)


def assume_places_stay(tx: Translator, places: Places, make_test: TestMaker) -> None:
    """What lies under an instance is checked with its other attributes."""
    paths: dict[Source | None, dict[Path, None]] = defaultdict(dict)
    passed = {source for source, path in places if path}  # Only what is found in these matters.
    tracked = tx.output.side_effects.id_to_variable.values() if places else ()
    written = {
        each.source for each in tracked if each.source and is_changed(tx, each)
    }  # No guard shows what was read in these.
    for (source, path), found in places.items():
        if found is not None and source not in written and (is_unrealised(found) or found.source in passed):
            continue
        if source in written or (is_in_frame(source) and not is_under_an_instance(tx.output, source)):
            root, whole = _way_to(tx, source, path)
            paths[root].update({whole: None} if whole or found is not None else {})
    for root, wanted in paths.items():
        if wanted:
            assume(tx, _PathsStay(Paths(wanted), make_test), root or pin(tx, tx.output.global_scope))
