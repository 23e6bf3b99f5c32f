"""Wrappers that enter the graph, and the guards on their metadata and their other attributes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import Source
from torch._dynamo.variables import TensorVariable, VariableTracker
from torch._dynamo.variables.builder import VariableBuilder
from torch._subclasses.fake_tensor import is_fake

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import Note
from dynamo_subclass_fix.torch_api.guards import Check, guard_together, guard_with
from dynamo_subclass_fix.torch_api.introspection import DYNAMO_MARKS, stored_attributes
from dynamo_subclass_fix.torch_api.memory import start_counting_writes
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.sources import is_in_frame
from dynamo_subclass_fix.torch_api.tensors import inner_names, metadata_of
from dynamo_subclass_fix.torch_api.trackers import Original, is_a
from dynamo_subclass_fix.tracing.classes import MISSING, is_users_wrapper, overridden_names
from dynamo_subclass_fix.tracing.state import existing_state, state_of
from dynamo_subclass_fix.tracing.trackers import fake_of
from dynamo_subclass_fix.tracing.wrappers import metadata
from dynamo_subclass_fix.tracing.wrappers.meeting import note_wrapper
from dynamo_subclass_fix.tracing.wrappers.old_releases import FAKES_ANY_OFFSET
from dynamo_subclass_fix.tracing.wrappers.snapshots import (
    LITERALS,
    defeats_comparison,
    has_partial_eq,
    is_record,
    objects_within,
    snapshot,
)

#: The ids of the wrappers whose metadata one guard compares together, so that what they share is compared once.
_COMPARED_TOGETHER: Note[set[int]] = Note("compared together", set)


def wrap_tensor(original: Original, builder: VariableBuilder, value: Tensor) -> VariableTracker:
    if not is_users_wrapper(type(value)) or builder.tx.output.export:
        return original(builder, value)
    note_wrapper(builder.tx.output, type(value))
    try:
        inner = [getattr(value, name) for name in inner_names(value)]
    except AttributeError as error:  # as in the frame of an `__init__` that runs after a graph break
        break_graph(Cause.WRAPPER_UNFINISHED, f"a {type(value).__name__} cannot be flattened: {error}")
    if any(map(is_fake, inner)):
        break_graph(Cause.WRAPPER_UNFINISHED, f"another tracer is running the code of a {type(value).__name__}")
    try:
        tracker = original(builder, value)
    except TypeError as error:
        if overridden_names(type(value)).isdisjoint(("size", "stride")):
            raise
        break_graph(Cause.WRAPPER_SIZE, f"torch asks a {type(value).__name__} for one dimension: {error}")
    metadata.note_input(builder.tx, value, builder.source)
    if is_a(tracker, TensorVariable) and is_users_wrapper(type(fake_of(tracker))):
        if builder.source not in state_of(builder.tx.output).wrapper_inputs and tracker.source == builder.source:
            start_counting_writes(tracker.as_proxy().node)
        state_of(builder.tx.output).wrapper_inputs.setdefault(builder.source, (value, fake_of(tracker)))
    return tracker


def describe_for_faking(original: Callable[..., Any], describer: object, tensor: Tensor, **options: object) -> object:
    description = original(describer, tensor, **options)
    if torch._guards.TracingContext.try_get() is None:
        return description
    if description.is_view and is_users_wrapper(type(tensor)) and (FAKES_ANY_OFFSET or not description.storage_offset):
        # Torch would repeat the view on a fake of its base, which fixes or confuses dynamic sizes.
        description = dataclasses.replace(description, is_view=False, base=None, creation_meta=None)
    grad = description.grad
    if grad is not None and grad.type is not description.type and is_users_wrapper(grad.type or description.type):
        # Torch would fake it as it fakes the tensor. A program that reads it gets it as an input of its own.
        description = dataclasses.replace(description, grad=None)
    return description


def _attributes(wrapper: Tensor, names: Collection[str]) -> dict[str, object]:
    held = stored_attributes(wrapper).items()
    return {name: value for name, value in held if name in names and not name.startswith(("_is_param", *DYNAMO_MARKS))}


def attributes_lost(output: OutputGraph, names: Collection[str]) -> Iterator[str]:
    """Those of the names under which a fake, which is rebuilt from the flattened form, holds something else."""
    for real, fake in state_of(output).wrapper_inputs.values():
        rebuilt = stored_attributes(fake)
        for name, value in _attributes(real, names).items():
            copy = rebuilt.get(name, MISSING)
            if isinstance(value, Tensor):
                yield from [] if isinstance(copy, Tensor) else [name]
            elif copy is not value and not _has_symbols(copy) and snapshot(copy) != snapshot(value):
                yield name


def _has_symbols(value: object) -> bool:
    return any(isinstance(part, (torch.SymInt, Tensor)) for part in objects_within(value))


def guard_inputs(output: OutputGraph, names: frozenset[str]) -> None:
    """`names` are those that the wrappers' code has used."""
    whole: list[tuple[Source, Tensor]] = []
    named: list[tuple[Source, Tensor]] = []
    for source, (real, fake) in state_of(output).wrapper_inputs.items():
        context, is_left_to_author = metadata_of(real), hasattr(type(real), "__metadata_guard__")
        if is_left_to_author or not is_in_frame(source):
            continue
        rebuilt = stored_attributes(fake)
        read = {name: value for name, value in _attributes(real, names).items() if not isinstance(value, Tensor)}
        read = {
            name: value
            for name, value in read.items()
            if rebuilt.get(name) is value or not _has_symbols(rebuilt.get(name))
        }
        literals = {name: value for name, value in read.items() if type(value) in LITERALS}
        _guard_entries(source, literals, names - vars(real).keys() - {"_is_param"})
        if defeats_comparison(context):
            _COMPARED_TOGETHER.of(output).add(id(real))
            whole.append((source, real))
        elif has_partial_eq(context):
            named.append((source, real))
        if others := [name for name, value in read.items() if name not in literals and not _is_within(value, context)]:
            _guard_alike([(source, real)], lambda wrapper, others=others: _attributes(wrapper, others), None)  # type: ignore[misc]
    _guard_alike(whole, metadata_of, None)
    _guard_alike(named, metadata_of, names)


def _is_within(value: object, context: object) -> bool:
    return any(part is value for part in objects_within(context))


def _guard_entries(source: Source, literals: dict[str, object], absent: frozenset[str]) -> None:
    """Torch's guard covers the flattened form. The class's code may read more, or find a default on the class."""

    names, values = list(literals), list(literals.values())

    def check(wrapper: Tensor) -> bool:
        if not absent.isdisjoint(wrapper.__dict__):
            return False
        return not names or [getattr(wrapper, name, MISSING) for name in names] == values

    guard_with(source, check, lambda place: f"{place} has the attributes that its code has read")


def _guard_alike(
    inputs: list[tuple[Source, Tensor]], read: Callable[[Tensor], object], names: frozenset[str] | None
) -> None:
    if inputs:
        traced = snapshot([read(real) for _, real in inputs], names)
        sources = [source for source, _ in inputs]
        guard_together(
            sources,
            lambda *given: snapshot(list(map(read, given)), names) == traced,
            "the wrappers have the same metadata",
        )


def metadata_check(output: OutputGraph, wrapper: Tensor) -> Check | None:
    """None where comparing the metadata with a deep copy of it, as torch does, is right."""
    kind, traced = type(wrapper), metadata_of(wrapper)
    if not is_users_wrapper(kind) or hasattr(kind, "__metadata_guard__") or not defeats_comparison(traced):
        return None
    content, state = None if id(wrapper) in _COMPARED_TOGETHER.of(output) else snapshot(traced), existing_state(output)
    # AOTAutograd compares a gradient's metadata with the traced one by `==`, so then an equal object will not do.
    pinned = _records(traced) if state is not None and state.returns_trainable_wrapper else None

    def check(candidate: Tensor) -> bool:
        is_alike = content is None or snapshot(metadata_of(candidate)) == content
        return is_alike and (pinned is None or list(map(id, _records(metadata_of(candidate)))) == list(map(id, pinned)))

    return check


def _records(context: object) -> list[object]:
    return [part for part in objects_within(context) if is_record(part) and type(part).__eq__ is object.__eq__]
