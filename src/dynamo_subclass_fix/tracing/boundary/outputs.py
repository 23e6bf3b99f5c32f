"""Instances that the traced code made, which become objects after the graph has run."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable

import torch
from torch import Tensor
from torch._dynamo import variables
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables import VariableTracker

from dynamo_subclass_fix.torch_api.autograd import forbid_recorded_writes
from dynamo_subclass_fix.torch_api.bytecode import emit_call, emit_pop
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.frames import never_a_root_frame
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.tensors import base_of, has_history, is_no_grad_view, is_stale, tensors_of
from dynamo_subclass_fix.torch_api.trackers import const, is_a, new_tuple, pin, unwrapped
from dynamo_subclass_fix.tracing.backward.attributes import assume_reads_stay
from dynamo_subclass_fix.tracing.backward.gradients import is_result_of_a_function, refuse_instances
from dynamo_subclass_fix.tracing.backward.later_writes import refuse_later_writes
from dynamo_subclass_fix.tracing.backward.lookups import assume_lookups_stay
from dynamo_subclass_fix.tracing.backward.packing import guard_hooks_if_they_matter, refuse_hooks_that_read_the_base
from dynamo_subclass_fix.tracing.backward.reentrant import assume_weights_stay_frozen
from dynamo_subclass_fix.tracing.backward.settings import assume_settings_stay
from dynamo_subclass_fix.tracing.boundary.carried import as_no_constant, generate_unread, items_of
from dynamo_subclass_fix.tracing.boundary.journal import make_writes, pack_write, use_codegen
from dynamo_subclass_fix.tracing.boundary.sharing import guard_overlap
from dynamo_subclass_fix.tracing.boundary.untrained_views import as_untrained_view
from dynamo_subclass_fix.tracing.boundary.written_views import guard_written_views
from dynamo_subclass_fix.tracing.dispatch.data import count_writes_to_new_data, is_view_of_data
from dynamo_subclass_fix.tracing.inherited.containers import guard_changed_apart
from dynamo_subclass_fix.tracing.inherited.module_hooks import guard_global_hooks
from dynamo_subclass_fix.tracing.python.objects import held_tensors
from dynamo_subclass_fix.tracing.state import existing_state, has_met_a_subclass, recall_earlier_passes, state_of
from dynamo_subclass_fix.tracing.trackers import Instance, fake_of, instances_in, leaves

_FRAMES_PER_INSTANCE, _MOST_EXTRA_FRAMES = 8, 8000


@never_a_root_frame
def _rebuild(values: Tensor, cls: type, is_detached: bool, keeps_history: bool, needs_plain_gradient: bool) -> Tensor:
    """The grad mode at the end of the graph need not be the one in which the program made the object."""
    with torch._C.DisableTorchFunction():
        if is_detached and not values.requires_grad:
            return Tensor._make_subclass(cls, values, False)
        if not keeps_history:
            return as_untrained_view(values, cls)
        was_enabled = torch.is_grad_enabled()
        torch._C._set_grad_enabled(True)
        try:
            # The backward of `view_as` makes a plain tensor of a gradient that has a class, as AOTAutograd needs.
            values = values.view_as(values) if values.requires_grad else values
            if needs_plain_gradient and values.grad_fn is not None:
                values.grad_fn.register_prehook(refuse_instances)
            return Tensor.as_subclass(values, cls)
        finally:
            torch._C._set_grad_enabled(was_enabled)


def _keeps_history(output: OutputGraph, instance: Instance) -> bool:
    """A view that was made under `no_grad()` has none, although it may require grad. Any other view may gain one."""
    fake = fake_of(instance)
    is_fixed = is_no_grad_view(fake) if fake.requires_grad else id(fake) in state_of(output).viewed_without_grad
    return not is_fixed or has_history(fake)


def generate(original: Callable[..., None], codegen: PyCodegen, value: object, *args: object, **kwargs: object) -> None:
    """Make each new instance once, with its attributes. Torch would make one for each use, without them."""
    if not is_a(value, VariableTracker) or not has_met_a_subclass(codegen.tx.output):
        return original(codegen, value, *args, **kwargs)
    tracker = value.unwrap()
    if _is_plain_view_of_data(codegen.tx.output, tracker):
        # Such calls as `+x` give another tracker for the very object.
        known = (each for each, name in codegen.tempvars.items() if name and type(each) is variables.TensorVariable)
        tracker = next((each for each in known if fake_of(each) is fake_of(tracker)), tracker)
        if codegen.tempvars.get(tracker) is None:
            emit_call(codegen, _data_of, functools.partial(original, codegen, copy.copy(tracker), *args, **kwargs))
            codegen.add_cache(tracker)
        return codegen.extend_output([codegen.create_load(codegen.tempvars[tracker])])
    if _is_a_new_record(tracker):
        return _generate_once(codegen, tracker, lambda: original(codegen, value, *args, **kwargs))
    if not is_a(tracker, Instance) or tracker.real is not None:
        return generate_unread(codegen, tracker, lambda: original(codegen, value, *args, **kwargs))
    # All are made before any is given its attributes, as those may lead through a long chain of others.
    writes = [write for instance in _make_all(codegen, tracker) for write in _writes_to(instance)]
    if writes:
        emit_call(codegen, make_writes, new_tuple(writes))
        emit_pop(codegen)
    return codegen.extend_output([codegen.create_load(codegen.tempvars[tracker])])


def _is_a_new_record(tracker: VariableTracker) -> bool:
    return "NamedTuple" in type(tracker).__name__ and tracker.source is None and bool(items_of(tracker))


def _generate_once(codegen: PyCodegen, record: VariableTracker, generate: Callable[[], None]) -> None:
    """Dynamo would walk and make a named tuple for each way that leads to it, as in a history with shared steps."""
    if codegen.tempvars.get(record) is None:
        with as_no_constant(record):
            generate()
        if codegen.tempvars.get(record) is not None:
            return
        codegen.add_cache(record)
    codegen.extend_output([codegen.create_load(codegen.tempvars[record])])
    codegen.clear_tos()


def _is_plain_view_of_data(output: OutputGraph, tracker: VariableTracker) -> bool:
    return type(tracker) is variables.TensorVariable and tracker.source is None and is_view_of_data(output, tracker)


@never_a_root_frame
def _data_of(view: Tensor) -> Tensor:
    with torch._C.DisableTorchFunction():
        return view.data


def _make_all(codegen: PyCodegen, first: Instance) -> list[Instance]:
    """Make the instance and the new ones that it holds, unless they are made already. Returns those that were not."""
    made, seen = [], set()
    waiting: list[VariableTracker | None] = [first]
    while waiting:
        if (tracker := waiting.pop()) is None or id(tracker := unwrapped(tracker)) in seen:
            continue
        seen.add(id(tracker))
        if not is_a(tracker, Instance):
            waiting += items_of(tracker)
        elif tracker.real is None and codegen.tempvars.get(tracker) is None:
            keeps_history, node = _keeps_history(codegen.tx.output, tracker), tracker.as_proxy().node
            facts = map(const, (tracker.is_detached, keeps_history, is_result_of_a_function(node)))
            emit_call(codegen, _rebuild, tracker.plain(), pin(codegen.tx, tracker.class_type), *facts)
            codegen.add_cache(tracker)
            if id(base_of(fake_of(tracker))) in state_of(codegen.tx.output).viewed_by_functions:
                emit_call(codegen, forbid_recorded_writes, tracker)
                emit_pop(codegen)
            made.append(tracker)
            waiting += [*tracker.entries.values(), *tracker.fields.values(), tracker.namespace]
    return made


def _refuse_stale_results(output: OutputGraph) -> None:
    """After a write, autograd refuses any use of the parts from `unbind` or `split`, and so to make them objects."""
    if not any(len(tensors_of(node)) > 1 for node in output.root_tracer.graph.nodes):
        return
    made = (fake_of(each) for each in instances_in(held_tensors(output)) if each.real is None)
    if any(is_stale(fake) and has_history(fake) for fake in made):
        break_graph(Cause.TENSOR_PROPERTY, "a tensor is written while its parts from `unbind` or `split` are kept")


def _writes_to(instance: Instance) -> list[VariableTracker]:
    state = {**instance.entries, **instance.fields, "__dict__": instance.namespace}
    return [*(pack_write(instance, name, item) for name, item in state.items() if item is not None), *instance.assumed]


def end_graph(original: Callable[..., object], output: OutputGraph, *args: object, **kwargs: object) -> object:
    recall_earlier_passes(output)
    state = existing_state(output)
    if state is None:
        return original(output, *args, **kwargs)
    assume_reads_stay(output.root_tx)
    assume_lookups_stay(output.root_tx)
    assume_settings_stay(output.root_tx)
    assume_weights_stay_frozen(output.root_tx)
    guard_overlap(output)
    guard_changed_apart(output)
    guard_global_hooks(output)
    guard_hooks_if_they_matter(output.root_tx)
    refuse_hooks_that_read_the_base(output.root_tx)
    refuse_later_writes(output.root_tx)
    guard_written_views(output)
    count_writes_to_new_data(output.root_tx)
    if any(_is_plain_view_of_data(output, value) for value in leaves(output.root_tx.stack)):
        use_codegen(output.root_tx)
    # Most releases walk the trackers by recursion. From Python 3.11 that takes none of the process's own stack.
    limit, needed = sys.getrecursionlimit(), _FRAMES_PER_INSTANCE * state.instances_made
    sys.setrecursionlimit(limit + (needed if sys.version_info >= (3, 11) else min(needed, _MOST_EXTRA_FRAMES)))
    try:
        if state.instances_made:
            _refuse_stale_results(output)
        return original(output, *args, **kwargs)
    finally:
        sys.setrecursionlimit(limit)
