"""Attributes that a backward reads. Eager reads them when that pass runs, and we while the forward pass is traced."""

from __future__ import annotations

from collections.abc import Iterator

from torch._dynamo import variables
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import Source
from torch._dynamo.variables.base import VariableTracker

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import Note, is_fullgraph, proved_wrong
from dynamo_subclass_fix.torch_api.frames import is_within
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.sources import chain_of, step_of
from dynamo_subclass_fix.torch_api.trackers import Translator, dict_items, is_a, pending_writes, unwrapped
from dynamo_subclass_fix.tracing.backward.assumptions import AttributeStays, Path, Paths
from dynamo_subclass_fix.tracing.backward.overrides import RECOMPUTED, current_backward
from dynamo_subclass_fix.tracing.boundary.journal import assume
from dynamo_subclass_fix.tracing.python.objects import is_changed
from dynamo_subclass_fix.tracing.state import state_of
from dynamo_subclass_fix.tracing.trackers import Class, Instance, is_input

#: Each attribute that a backward has read, by its owner and its name, with the value that it found.
_READS: Note[dict[tuple[VariableTracker, str], VariableTracker | None]] = Note("backward reads", dict)


def note_read(tx: Translator, owner: Instance | Class, name: str, value: VariableTracker | None) -> None:
    """Break the graph if it goes on to change the attribute. A change after the call is checked for."""
    backward = current_backward(tx.output)
    if backward is None:
        if not (RECOMPUTED.peek(tx.output) and is_input(owner)):
            return
    elif is_a(owner, Instance) and is_within(owner.home, backward.tracer()):
        return
    before = _writes(tx, owner, name, value)
    # Each call changes it for the earlier ones too, whose backward passes may yet be pending.
    is_rewritten = bool(before) and owner.source is not None and not is_fullgraph(tx)
    if is_rewritten or proved_wrong(tx, note_read, lambda: _writes(tx, owner, name, value) != before):
        break_graph(Cause.BACKWARD_READS_CHANGE, f"a backward reads `{name}`, which the compiled code also changes")
    _READS.of(tx.output)[owner, name] = value


def _writes(tx: Translator, owner: Instance | Class, name: str, value: VariableTracker | None) -> list[object]:
    """Something that differs once the traced code has changed the attribute, or anything within it."""
    cls = owner.class_type if is_a(owner, Instance) else owner.as_python_constant()
    class_writes = state_of(tx.output).class_writes
    tables = [{name: class_writes[base, name]} for base in cls.__mro__ if (base, name) in class_writes]
    if is_a(owner, Instance):
        tables += [owner.entries, owner.fields]
        if owner.namespace is not None and (owner.real is None or is_changed(tx, owner.namespace)):
            tables.append({key.as_python_constant(): item for key, item in dict_items(owner.namespace)})
    return [*(id(table[name]) for table in tables if name in table), *_writes_within(tx, value)]


def _writes_within(tx: Translator, value: VariableTracker | None) -> Iterator[object]:
    if value is None or is_a(unwrapped(value), (variables.ConstantVariable, variables.TensorVariable)):
        return
    parts = [] if value.source is not None else [value]
    for tracker in tx.output.side_effects.id_to_variable.values() if value.source is not None else ():
        if is_changed(tx, tracker) and value.source in chain_of(tracker.source):
            parts.append(tracker)
    for part in parts:
        items = vars(part).get("items", ())
        yield [
            *map(id, items.values() if isinstance(items, dict) else items),
            *map(id, pending_writes(tx, part).values()),
        ]


def assume_reads_stay(tx: Translator) -> None:
    """Call this when the graph ends."""
    reads = _READS.peek(tx.output) or {}
    paths = _paths_used(tx.output, {value.source for value in reads.values() if value is not None and value.source})
    for (owner, name), value in reads.items():
        within = () if value is None or value.source is None else paths[value.source]
        assume(tx, AttributeStays(name, Paths([(), *within])), owner)


def _paths_used(output: OutputGraph, roots: set[Source]) -> dict[Source, set[Path]]:
    """Below each root, the attributes and items that the graph is guarded on."""
    paths: dict[Source, set[Path]] = {root: set() for root in roots}
    for guard in output.guards if roots else ():
        path: Path = ()
        for source in chain_of(guard.originating_source):
            if source in paths and path:
                paths[source].add(path)
            step = step_of(output.root_tx, source)
            path = () if step is None else (*step, *path)
    return paths
