"""Keeps the metadata on fake wrappers in step with the traced program, and the program's objects on the results."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import variables
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.output_graph import OutputGraph, SubgraphTracer
from torch._dynamo.source import AttrSource, Source
from torch._dynamo.variables import VariableTracker
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch.fx import Proxy
from torch.utils._pytree import tree_map_only

from dynamo_subclass_fix.torch_api.bytecode import emit_call
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import Note
from dynamo_subclass_fix.torch_api.frames import never_a_root_frame
from dynamo_subclass_fix.torch_api.guards import guard_same_object
from dynamo_subclass_fix.torch_api.introspection import store_attribute
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.trackers import (
    Translator,
    const,
    dict_items,
    is_a,
    is_unrealised,
    known_value,
    lazy,
    new_tuple,
    pin,
    sequence_items,
)
from dynamo_subclass_fix.tracing.boundary.journal import keep_for_codegen
from dynamo_subclass_fix.tracing.classes import MISSING, is_users_wrapper
from dynamo_subclass_fix.tracing.python.objects import is_changed, is_ordinary_object, stored_values, traced_attributes
from dynamo_subclass_fix.tracing.state import existing_state, state_of
from dynamo_subclass_fix.tracing.trackers import fake_of
from dynamo_subclass_fix.tracing.wrappers.snapshots import (
    is_mutable,
    is_record,
    objects_within,
    snapshot,
    without_symbols,
)

_Made = dict[VariableTracker, object]
_Changes = dict[str, object]


def is_wrapper(tracker: VariableTracker) -> bool:
    return is_a(tracker, variables.TensorVariable) and is_users_wrapper(type(fake_of(tracker)))


def note_input(tx: Translator, wrapper: Tensor, source: Source) -> None:
    """A fake wrapper shares its metadata objects with the real one."""
    state = state_of(tx.output)
    for name, value in vars(wrapper).items():
        if name.isidentifier() and (is_mutable(value) or is_record(value)):
            place = AttrSource(source, name)
            _, origin = state.metadata_origins.setdefault(id(value), (value, lazy(value, place)))
            if origin.source is not None:
                guard_same_object(place, origin.source)


def origin_of(tx: Translator, value: object) -> VariableTracker | None:
    """The program's own object, for which `value` stands on a fake wrapper."""
    state = existing_state(tx.output)
    return None if state is None or id(value) not in state.metadata_origins else state.metadata_origins[id(value)][1]


def materialise(tx: Translator, tracker: VariableTracker, made: _Made | None = None) -> Any:
    """A real object with the present content of a traced one, for a wrapper's own code to run on."""
    tracker, made = tracker.realize(), {} if made is None else made
    if tracker not in made:
        made[tracker] = MISSING
        if not is_a(tracker, variables.TensorVariable):
            made[tracker] = _make(tx, tracker, made)
    if made[tracker] is MISSING:
        happened = "a wrapper subclass's metadata holds a tensor, or itself"
        break_graph(Cause.WRAPPER_METADATA, happened, "List tensors in __tensor_flatten__")
    return made[tracker]


def _make(tx: Translator, tracker: VariableTracker, made: _Made) -> object:
    value: Any
    make = functools.partial(materialise, tx, made=made)
    if is_a(tracker, variables.SymNodeVariable):
        return tracker.evaluate_expr(tx.output)
    if type(tracker) in (variables.ListVariable, variables.TupleVariable):
        value = tracker.python_type()(map(make, sequence_items(tracker) or ()))
    elif (items := sequence_items(tracker)) is not None and hasattr(tracker.python_type(), "_make"):
        value = tracker.python_type()._make(map(make, items))
    elif is_a(tracker, variables.lists.SizeVariable):
        value = torch.Size(map(make, tracker.items))
    elif type(tracker) is variables.ConstDictVariable:
        value = {make(key): make(item) for key, item in dict_items(tracker)}
    elif is_ordinary_object(tracker) and is_record(tracker.value):
        value = object.__new__(tracker.python_type())
        for name, item in traced_attributes(tx, tracker).items():
            store_attribute(value, name, make(item))
    elif (value := known_value(tracker, MISSING)) is MISSING:
        break_graph(Cause.WRAPPER_METADATA, f"a wrapper subclass is given a {tracker.python_type().__name__}")
    else:
        return value
    if not isinstance(value, tuple):
        state_of(tx.output).metadata_origins[id(value)] = (value, tracker)
    return value


def _copy(wrapper: Any, changes: _Changes) -> Tensor:
    names, context = wrapper.__tensor_flatten__()
    inner = {name: getattr(wrapper, name) for name in names}
    copy = type(wrapper).__tensor_unflatten__(inner, context, wrapper.size(), wrapper.stride())
    vars(copy).update({**vars(wrapper), **changes})
    return copy


class _Relabel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, wrapper: Tensor, changes: _Changes) -> Tensor:
        return _copy(wrapper, changes)

    @staticmethod
    def backward(ctx: object, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def relabelled(tx: Translator, tracer: SubgraphTracer, wrapper: Proxy, changes: _Changes) -> VariableTracker:
    """A wrapper over the same inner tensors with other metadata. The real one changes only after the graph."""

    def with_metadata(wrapper: Tensor) -> Tensor:
        if not wrapper.requires_grad:
            return _copy(wrapper, changes)
        with torch.enable_grad():
            return _Relabel.apply(wrapper, changes)

    with_metadata.sets_metadata = True  # type: ignore[attr-defined]
    return wrap_fx_proxy(tx, tracer.create_proxy("call_function", with_metadata, (wrapper,), {}))


#: By the id of a metadata object, itself and the ids of all that it holds. Many wrappers may share one.
_CONTENTS: Note[dict[int, tuple[object, set[int]]]] = Note("contents of metadata", dict)


def tracked_within(tx: Translator, value: object) -> list[VariableTracker]:
    """The trackers of those parts of a metadata object that the traced code has met."""
    contents, trackers = _CONTENTS.of(tx.output), tx.output.side_effects.id_to_variable
    if id(value) not in contents:
        contents[id(value)] = value, set(map(id, objects_within(value)))
        state_of(tx.output).last_steps.append(contents.clear)
    return [trackers[key] for key in trackers.keys() & contents[id(value)][1]]


def _changes_to(tx: Translator, fake: Tensor) -> _Changes:
    changes = {}
    for name, value in vars(fake).items():
        origin = origin_of(tx, value)
        if origin is None:
            continue
        tracked = tracked_within(tx, value)
        if (origin.is_realized() and not tracked) or any(is_changed(tx, tracker) for tracker in tracked):
            current = materialise(tx, origin)
            if snapshot(current) != snapshot(value):
                changes[name] = current
    return changes


def refresh_arguments(
    original: Callable[..., Proxy],
    tracer: SubgraphTracer,
    kind: str,
    target: object,
    args: object,
    kwargs: object,
    *rest: object,
    **options: object,
) -> Proxy:
    """Traced writes to a metadata object are pending, so an operation on the fake wrapper would not see them."""
    state = existing_state(tracer.output_graph)
    if state is not None and state.metadata_origins and getattr(target, "sets_metadata", None) is not True:
        tx = tracer.output_graph.current_tx

        def refresh(argument: Proxy) -> Proxy:
            fake: Any = argument.node.meta.get("example_value")
            changes = _changes_to(tx, fake) if is_users_wrapper(type(fake)) else None
            # Not the current tracer: within a subgraph, `x.T` of an outer `x` becomes a node of the outer graph.
            return relabelled(tx, tracer, argument, changes).as_proxy() if changes else argument

        args, kwargs = tree_map_only(Proxy, refresh, (args, kwargs))
    return original(tracer, kind, target, args, kwargs, *rest, **options)


def _origins_on(tx: Translator, tracker: VariableTracker) -> dict[str, VariableTracker]:
    state = existing_state(tx.output)
    if state is None or not state.has_wrappers or not is_wrapper(tracker) or tracker.source is not None:
        return {}
    found = {name: origin_of(tx, value) or _specialised(tx, value) for name, value in vars(fake_of(tracker)).items()}
    return {name: origin for name, origin in found.items() if origin is not None}


def _specialised(tx: Translator, value: object) -> VariableTracker | None:
    """A symbolic size in a result's metadata would reach the caller as a symbol. Compile for each value of it."""
    concrete = without_symbols(value)
    return None if concrete is value else lazy(concrete, pin(tx, concrete))


def prepare_results(
    original: Callable[..., object], output: OutputGraph, tx: Translator, *args: object, **kwargs: object
) -> object:
    state = existing_state(output)
    if state is not None and state.has_wrappers:
        origins: list[VariableTracker] = []
        live = (tx.stack, tx.symbolic_locals, stored_values(tx))
        VariableTracker.visit(lambda tracker: origins.extend(_origins_on(tx, tracker).values()), live)
        if origins:
            keep_for_codegen(tx, origins)
    return original(output, tx, *args, **kwargs)


@never_a_root_frame
def _with_objects(wrapper: Tensor, names: tuple[str, ...], *values: object) -> Tensor:
    vars(wrapper).update(zip(names, values))
    return wrapper


def generate(
    original: Callable[..., None], codegen: PyCodegen, value: VariableTracker, *args: object, **kwargs: object
) -> None:
    """A wrapper that leaves the graph carries the objects of the first call. Give it those of this call."""
    origins = _origins_on(codegen.tx, value) if is_a(value, variables.TensorVariable) else None
    if not origins:
        return original(codegen, value, *args, **kwargs)
    state_of(codegen.tx.output).returns_trainable_wrapper |= fake_of(value).requires_grad
    # Realising a list that the program never read would guard on each of its items.
    objects = [origin.source if is_unrealised(origin) else origin for origin in origins.values()]
    wrapper = functools.partial(original, codegen, value, *args, **kwargs)
    return emit_call(codegen, _with_objects, wrapper, new_tuple(map(const, origins)), *objects)
