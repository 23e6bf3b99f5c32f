"""Writes to objects that outlive the call. They are made after the graph has run, past the hooks already traced."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.source import Source
from torch._dynamo.variables import UserDefinedObjectVariable, VariableTracker

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.frames import never_a_root_frame
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.trackers import Translator, const, is_a, new_tuple, pin
from dynamo_subclass_fix.tracing.backward.assumptions import Assumption
from dynamo_subclass_fix.tracing.backward.overrides import current_backward
from dynamo_subclass_fix.tracing.state import state_of
from dynamo_subclass_fix.tracing.trackers import Instance


@never_a_root_frame
def make_writes(writes: Iterable[tuple[Any, ...]]) -> None:
    """Each write is a target, a name and a value; without a value it is a deletion."""
    with torch._C.DisableTorchFunction():
        for target, name, *value in writes:
            # Torch's own setter is called, as the class may have a property of that name.
            if name in ("data", "grad") and issubclass(type(target), torch.Tensor):
                vars(torch._C.TensorBase)[name].__set__(target, value[0])
                continue
            if name == "_version" and issubclass(type(target), torch.Tensor):
                for _ in range(0 if torch.Tensor.is_inference(target) else value[0]):
                    torch.autograd.graph.increment_version(target)
                continue
            raw: Any = type if issubclass(type(target), type) else object
            # Setting first lets a deletion work where the traced code itself had made the attribute.
            raw.__setattr__(target, name, value[0] if value else None)
            if not value:
                raw.__delattr__(target, name)


def pack_write(target: VariableTracker, name: str, value: VariableTracker | None) -> VariableTracker:
    if name == "__dict__" and value is not None and value.source is not None:
        value = _Unexamined(value.source)  # While torch 2.12 updates a dictionary, a new one stands for it.
    return new_tuple([target, const(name)] if value is None else [target, const(name), value])


class _Replayer:
    """Dynamo replays one assignment to `writes`, so its rules on order, liveness and subgraphs cover ours."""

    writes = property(lambda self: (), never_a_root_frame(lambda self, writes: make_writes(writes)))


class Journal:
    def __init__(self, tx: Translator) -> None:
        self.replayer = _Replayer()
        self.tracker = UserDefinedObjectVariable(self.replayer, source=pin(tx, self.replayer))
        self.entries: dict[tuple[int, str], VariableTracker] = {}
        self.log = new_tuple([])


def _open_journal(tx: Translator) -> Journal:
    state, effects = state_of(tx.output), tx.output.side_effects
    journal = state.journal = state.journal or Journal(tx)
    if journal.replayer not in effects:
        effects.track_object_existing(journal.replayer, journal.tracker)
        # Dynamo replays from the last object to the first, and an assumption must find all else in place.
        effects.id_to_variable = {id(journal.replayer): journal.tracker, **effects.id_to_variable}
    effects.store_attr(journal.tracker, "writes", journal.log)
    return journal


def use_codegen(tx: Translator) -> None:
    """Where a graph has no side effects, Dynamo would return its tensors without asking `PyCodegen`."""
    _open_journal(tx)


def keep_for_codegen(tx: Translator, trackers: list[VariableTracker]) -> None:
    """Have Dynamo generate each result through `PyCodegen`, where these objects must still be at hand."""
    vars(_open_journal(tx).tracker)["kept"] = trackers


def record_write(
    tx: Translator, real: object, target: VariableTracker, name: str, value: VariableTracker | None
) -> None:
    if current_backward(tx.output) is not None:  # The journal is replayed after the forward pass.
        break_graph(Cause.WRITE_IN_SUBGRAPH, f"a backward sets `{name}` on an object from outside")
    journal = _open_journal(tx)
    if name == "__dict__":
        journal.entries.pop((id(real), name), None)  # It must come after the writes to the dictionary that it replaces.
    journal.entries[id(real), name] = pack_write(target, name, value)
    journal.log.items[:] = journal.entries.values()


def withdraw_write(tx: Translator, real: object, name: str) -> None:
    if journal := state_of(tx.output).journal:
        del journal.entries[id(real), name]
        journal.log.items[:] = journal.entries.values()


def assume(tx: Translator, assumption: Assumption, subject: VariableTracker | Source | list[Source]) -> None:
    """Have the backward pass check the assumption, of the object as this call leaves it."""
    assumptions = state_of(tx.output).assumptions
    assumptions.is_needed = True
    subject = new_tuple(map(_Unexamined, subject)) if isinstance(subject, list) else subject
    subject = _Unexamined(subject) if isinstance(subject, Source) else subject
    write = pack_write(_Unexamined(assumptions), "next", new_tuple([_Unexamined(assumption), subject]))
    if is_a(subject, Instance) and subject.real is None:
        subject.assumed.append(write)  # It becomes an object only if it outlives the call.
    else:
        journal = _open_journal(tx)
        journal.entries[id(write), ""] = write
        journal.log.items[:] = journal.entries.values()


class _Unexamined(VariableTracker):
    """An object of ours, or the source of one of the program's, that only the generated code needs."""

    _nonvar_fields = VariableTracker._nonvar_fields | {"value"}

    def __init__(self, value: object) -> None:
        super().__init__()
        self.value = value

    def reconstruct(self, codegen: PyCodegen) -> None:
        codegen(self.value if isinstance(self.value, Source) else pin(codegen.tx, self.value))
