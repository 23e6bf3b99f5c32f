"""Carrying instances into and out of `checkpoint`, `autograd.Function` and other higher-order operators."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables import VariableTracker, higher_order_ops

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.autograd import is_checkpoint_node, is_function_node
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import Note, is_fullgraph, proved_wrong
from dynamo_subclass_fix.torch_api.frames import is_within
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.targets import memory_written_by, new_nodes, note_writes_of_body
from dynamo_subclass_fix.torch_api.tensors import base_of, memory_of, storages_of, tensors_of, times_written
from dynamo_subclass_fix.torch_api.trackers import (
    Arguments,
    Keywords,
    Original,
    Translator,
    is_a,
    known_value,
    new_tuple,
    sequence_items,
    unwrapped,
)
from dynamo_subclass_fix.tracing.backward import recomputing, reentrant
from dynamo_subclass_fix.tracing.backward.autocast import check_traced_backward, tracing_without_autocast
from dynamo_subclass_fix.tracing.backward.context_marks import refuse_ignored_marks
from dynamo_subclass_fix.tracing.backward.local_state import noting_local_state
from dynamo_subclass_fix.tracing.backward.lookups import noting_lookups
from dynamo_subclass_fix.tracing.backward.overrides import trace_backward
from dynamo_subclass_fix.tracing.backward.packing import note_new, note_saved_by_a_function
from dynamo_subclass_fix.tracing.backward.saved import USED_BY_BACKWARDS, are_hooks_set
from dynamo_subclass_fix.tracing.boundary.function_views import (
    detach_results,
    hides_its_gradient,
    note_views_of_arguments,
    tell_results_from_arguments,
)
from dynamo_subclass_fix.tracing.boundary.old_releases import (
    BODY_TRACERS,
    is_escaped_alias,
    order_inputs_of_forward,
    region_operator,
    trace_regions_anew,
    without_dispatch,
)
from dynamo_subclass_fix.tracing.boundary.sharing import written_inputs
from dynamo_subclass_fix.tracing.classes import has_own_torch_function, overridden_names
from dynamo_subclass_fix.tracing.dispatch.data import is_written_through_data
from dynamo_subclass_fix.tracing.dispatch.plain import layout_of, to_plain
from dynamo_subclass_fix.tracing.dispatch.torch_function import claimants_among
from dynamo_subclass_fix.tracing.dispatch.writes import refuse_saving_inference_tensors
from dynamo_subclass_fix.tracing.python.objects import is_new_object
from dynamo_subclass_fix.tracing.state import (
    Scope,
    follows_an_instance,
    has_met_a_subclass,
    is_ours_by_the_end,
    is_ours_to_mend,
    state_of,
)
from dynamo_subclass_fix.tracing.trackers import Instance, fake_of, instances_in, is_tensor

_AUTOGRAD_FUNCTION, _HOOK = "autograd.Function", "register_hook"
#: For each operator that is being traced, the tensors that its bodies returned; None unless we restore its results.
_BODIES: Note[list[list[Arguments] | None]] = Note("bodies", lambda: [None])
#: The outer tensors that torch is about to take for results of a function, each with its fields as they were.
_PASSING: Note[list[tuple[Any, dict[str, Any]]]] = Note("passing", list)
#: Entered within a checkpoint that works, in eager, through hooks on saved tensors.
_HOOKED_CHECKPOINT = Note("hooked checkpoint", Scope)
_WRITTEN_INPUTS: Note[set[int]] = Note("memory of written inputs", set)


@contextlib.contextmanager
def _collecting(tx: Translator, bodies: list[Arguments] | None) -> Iterator[None]:
    _BODIES.of(tx.output).append(bodies)
    try:
        yield
    finally:
        _BODIES.of(tx.output).pop()


def _is_backward(tx: Translator, description: str) -> bool:
    """Dynamo is strict while it traces the backward of an `autograd.Function`, and only then."""
    return description == _AUTOGRAD_FUNCTION and tx.strict_checks_fn is not None


def _is_control_flow(description: str) -> bool:
    """These compile their bodies in eager too, return plain tensors there, and cannot break the graph."""
    return any(name in description for name in ("cond", "while_loop", "map", "scan"))


def _make_inputs(
    original: Callable[..., Arguments],
    sub_args: Arguments,
    tracer: object,
    tx: Translator,
    set_subgraph_inputs: str,
    description: str,
    *args: object,
    **kwargs: object,
) -> Arguments:
    """Torch would rebuild each tracker over a new placeholder, and so lose the object."""
    instances = [] if set_subgraph_inputs == "automatic" else instances_in(sub_args)
    if not instances:
        return original(sub_args, tracer, tx, set_subgraph_inputs, description, *args, **kwargs)
    inner = original([to_plain(arg) for arg in sub_args], tracer, tx, set_subgraph_inputs, description, *args, **kwargs)
    if _is_backward(tx, description):
        return inner  # These are gradients, for which the results only lend their shapes.
    if description == _AUTOGRAD_FUNCTION:
        # The body may use the outer object itself: gradients are routed by position, not by use.
        return [outer if instances_in([outer]) else placeholder for outer, placeholder in zip(sub_args, inner)]
    if claimants_among(tx, instances) and not _is_control_flow(description):
        _refuse(instances[0], "enters")
    return inner


def _trace_body(
    tracer_name: str,
    original: Callable[..., Any],
    tx: Translator,
    f: VariableTracker,
    sub_args: Arguments,
    sub_kwargs: Keywords | None,
    description: str,
    *args: object,
    **kwargs: object,
) -> object:
    bodies, given = _BODIES.of(tx.output)[-1], [f, *sub_args, *(sub_kwargs or {}).values()]
    if _is_backward(tx, description) or description == _HOOK:
        context = sub_args[0] if description != _HOOK else None
        local_state = noting_local_state(tx, given, is_checkpoint=False)
        with _collecting(tx, None), noting_lookups(tx, context), local_state, tracing_without_autocast(tx):
            traced = trace_backward(
                tx,
                sub_args,
                lambda: original(tx, f, sub_args, sub_kwargs, description, *args, **kwargs),
                functools.partial(_returned, tracer_name),
            )
            check_traced_backward(tx, traced[1])
        if description == _AUTOGRAD_FUNCTION:
            used = tensors_of(*(outer.node for outer in traced[2]))
            USED_BY_BACKWARDS.of(tx.output).update({id(fake): fake for fake in used})
            _refuse_writing_backward(tx, traced[1])
            _refuse_reading_written_inputs(tx, sub_args[0], used)
            if has_met_a_subclass(tx.output):
                order_inputs_of_forward(tx)
        return traced
    is_checkpoint = "checkpoint" in description
    is_recomputed = is_checkpoint and torch.is_grad_enabled()
    with _collecting(tx, None), recomputing.tracing_a_body(tx, given) if is_recomputed else contextlib.nullcontext():
        traced = original(tx, f, sub_args, sub_kwargs, description, *args, **kwargs)
    if is_checkpoint:
        recomputing.refuse_repeated_writes(tx, traced[1])
    if description == _AUTOGRAD_FUNCTION:
        refuse_ignored_marks(tx, sub_args[0], _tensors_in(_returned(tracer_name, traced)))
    if has_met_a_subclass(tx.output) and description == _AUTOGRAD_FUNCTION:
        _unpack_saved(tx, sub_args[0], [_returned(tracer_name, traced)])
        if tracer_name != "speculate_subgraph":
            _note_passing(tx, traced[3], _tensors_in(traced[0]))
    if has_met_a_subclass(tx.output) and tracer_name == "speculate_subgraph":
        results = _tensors_in(traced[0][0])
        if bodies is not None:
            bodies.append(results)
            if description == _AUTOGRAD_FUNCTION:
                traced = _with_inner_proxies(traced)
        elif not _is_control_flow(description):
            for result in results:
                if is_a(result, Instance):
                    _refuse(result)
    return traced


def _refuse_writing_backward(tx: Translator, backward: torch.fx.Graph) -> None:
    """The compiled pass saves the tensor, so its own write would spoil the pass of an earlier call."""
    written = memory_written_by(backward.nodes)
    nodes = tx.output.root_tracer.graph.nodes if written else ()
    is_writing_input = written & memory_of(*(node for node in nodes if node.op in ("placeholder", "get_attr")))
    if not is_writing_input or not is_ours_by_the_end(tx, _refuse_writing_backward):
        return
    if not is_fullgraph(tx):
        break_graph(Cause.WRITE_IN_SUBGRAPH, "a backward writes to a tensor from outside")
    # The backward pass would write to the forward pass's new values, and not to the input.
    if proved_wrong(tx, _WRITTEN_INPUTS, lambda: written & memory_written_by(nodes)):
        break_graph(Cause.WRITE_IN_SUBGRAPH, "a backward writes to a tensor that the compiled code writes to as well")


def _refuse_reading_written_inputs(tx: Translator, context: VariableTracker, used: list[torch.Tensor]) -> None:
    """Each call writes them for the earlier ones too, and the compiled pass would refuse what eager's just reads."""
    box = vars(context).get("saved_tensors")  # Eager refuses these too.
    saved = [fake_of(each) for each in _tensors_in(new_tuple([] if box is None else list(box.tensors)))]
    read = set().union(*map(storages_of, used)).difference(*map(storages_of, saved))

    def is_written() -> bool:
        if not follows_an_instance(tx.output):
            return False
        if (memory := _WRITTEN_INPUTS.peek(tx.output)) is None:
            fakes = tensors_of(*written_inputs(tx.output))
            _WRITTEN_INPUTS.set(tx.output, memory := {each for fake in fakes for each in storages_of(fake)})
        return bool(read & memory)

    if read and not is_fullgraph(tx) and proved_wrong(tx, _refuse_reading_written_inputs, is_written):
        break_graph(Cause.BACKWARD_READS_CHANGE, "a backward reads an input that the compiled code writes to")


def _returned(tracer_name: str, traced: Any) -> VariableTracker:
    return traced[0][0] if tracer_name == "speculate_subgraph" else traced[0]


def _note_passing(tx: Translator, outputs: Arguments, results: Arguments) -> None:
    """An outer tensor that the forward has only stored somewhere is made an output too, which takes no gradient."""
    for each in map(unwrapped, outputs or ()):
        is_outer = is_a(each, variables.TensorVariable) and is_within(tx.output.current_tracer, each.as_proxy().tracer)
        if is_outer and not any(each is result for result in results):
            _PASSING.of(tx.output).append((each, dict(vars(each))))


def _restore_passing(tx: Translator, count: int) -> None:
    passing = _PASSING.of(tx.output)
    while len(passing) > count:
        tracker, fields = passing.pop()
        tracker.proxy, tracker.requires_grad = fields["proxy"], fields["requires_grad"]


def _unpack_saved(tx: Translator, context: VariableTracker, results: Arguments) -> None:
    """Autograd gives back the object that was saved only if it is no result, and has not passed through hooks."""
    box = vars(context).get("saved_tensors")
    if box is None or not instances_in(box.tensors):
        return
    for instance in () if _HOOKED_CHECKPOINT.of(tx.output) else instances_in(box.tensors):
        note_saved_by_a_function(tx, instance)
    is_hooked = bool(_HOOKED_CHECKPOINT.of(tx.output)) or are_hooks_set(tx)
    made = {id(each) for each in instances_in(results) if not is_within(tx.output.current_tracer, each.home)}
    for instance in instances_in(box.tensors) if is_hooked else ():
        if not is_within(tx.output.current_tracer, instance.home):  # From here on, only its values are used.
            state_of(tx.output).owned_nodes.pop(instance.as_proxy().node, None)
    box.tensors = [to_plain(each) if is_hooked or id(each.unwrap()) in made else each for each in box.tensors]


def _with_inner_proxies(traced: Any) -> object:
    """A forward that returns its input returned the outer object, where torch expects a value of the subgraph."""
    (result, spec), graph, lifted = traced
    holder = new_tuple([result])
    for container, key, tensor in _containers_and_tensors(holder):
        if is_a(tensor, Instance) and tensor.proxy in lifted:
            container[key] = tensor.plain()
            container[key].proxy = lifted[tensor.proxy]
    return (holder.items[0], spec), graph, lifted


def _refuse(instance: Instance, verb: str = "leaves") -> None:
    happened = f"a {instance.class_type.__name__} {verb} a higher-order operator"
    break_graph(Cause.SUBGRAPH_BOUNDARY, f"{happened} that would lose its class or attributes")


def _containers_and_tensors(tracker: VariableTracker) -> Iterator[tuple[Any, Any, VariableTracker]]:
    """Each tensor within lists, tuples and dictionaries, after the container that holds it and its key there."""
    items = tracker.items if is_a(tracker, variables.ConstDictVariable) else sequence_items(tracker)
    for key, item in list(items.items() if isinstance(items, dict) else enumerate(items or ())):
        if isinstance(item, variables.TensorVariable):
            yield items, key, item.realize()
        else:
            yield from _containers_and_tensors(item.realize())


def _tensors_in(tracker: VariableTracker) -> Arguments:
    return [tensor for _, _, tensor in _containers_and_tensors(new_tuple([tracker]))]


def _call_keeping_instances(
    original: Original, operator: VariableTracker, tx: Translator, args: Arguments, kwargs: Keywords
) -> VariableTracker:
    if instances_in(args, kwargs):
        original = without_dispatch(operator, original)
    is_reentrant = "use_reentrant" not in kwargs or known_value(kwargs["use_reentrant"].realize()) in (True, None)
    bodies: list[Arguments] = []
    effects_within, passing = tx.output.side_effects, len(_PASSING.of(tx.output))
    is_checkpoint = isinstance(operator, higher_order_ops.CheckpointHigherOrderVariable)
    is_hooked = is_checkpoint and not is_reentrant
    scope = _HOOKED_CHECKPOINT.of(tx.output) if is_hooked else reentrant.in_reentrant(tx, list(args[1:]))
    preserves = "preserve_rng_state" not in kwargs or known_value(kwargs["preserve_rng_state"].realize()) is not False
    draws = recomputing.refusing_to_draw(tx) if is_checkpoint and not preserves else contextlib.nullcontext()
    try:
        with _collecting(tx, bodies), scope if is_checkpoint else contextlib.nullcontext(), draws:
            result = new_tuple([_noting_what_the_body_does(original, operator, tx, args, kwargs)])
    except RuntimeError as error:
        if not has_met_a_subclass(tx.output) or not is_escaped_alias(error):
            raise
        happened = "an autograd.Function both saves a view and has side effects, perhaps those of an override"
        break_graph(Cause.SAVED_VIEW, happened)
    if not has_met_a_subclass(tx.output):
        return result.items[0]
    if is_checkpoint:
        _refuse_second_run(tx, args, kwargs, result.items[0], is_reentrant)
    _remember_inputs(tx, effects_within)
    _restore_passing(tx, passing)
    places = list(_containers_and_tensors(result))
    inside = bodies[0] if bodies else [tensor for _, _, tensor in places]
    for index, instance in enumerate(inside):
        if is_a(instance, Instance):
            if len(inside) != len(places):
                _refuse(instance)
            container, key, outside = places[index]
            container[key] = _bring_out(tx, operator, instance, outside, is_function=not is_hooked)
    return result.items[0]


def _noting_what_the_body_does(
    original: Original, operator: VariableTracker, tx: Translator, args: Arguments, kwargs: Keywords
) -> VariableTracker:
    with new_nodes(tx.output.current_tracer.graph) as added:
        result = original(operator, tx, args, kwargs)
    for call in (node for node in added if isinstance(node.target, torch._ops.HigherOrderOperator)):
        if isinstance(body := tx.output.nn_modules.get(str(call.all_input_nodes[0].target)), torch.fx.GraphModule):
            note_writes_of_body(call, body.graph)
            note_views_of_arguments(call, body.graph)
            places = hides_its_gradient(call, tx.output.nn_modules) if is_function_node(call) else []
            if places and is_ours_to_mend(tx, hides_its_gradient):
                detach_results(body, places)
        if has_met_a_subclass(tx.output):
            tell_results_from_arguments(call)
    return result


def _refuse_second_run(
    tx: Translator, args: Arguments, kwargs: Keywords, result: VariableTracker, is_reentrant: bool
) -> None:
    """For a checkpoint that has just been traced."""
    call = next(filter(is_checkpoint_node, reversed(tx.output.current_tracer.graph.nodes)))
    if not is_fullgraph(tx):
        recomputing.refuse_what_recomputing_shows(tx, instances_in(args, kwargs))
    recomputing.refuse_later_write(tx, call)
    given = _tensors_in(new_tuple(args[1:]))
    saved = (fake for fake in map(fake_of, given) if fake.requires_grad and torch.is_grad_enabled())
    # The compiler keeps the values that this call has written, and eager recomputes with those of the last call.
    written = (node for node in call.all_input_nodes if times_written(node) or is_written_through_data(tx.output, node))
    USED_BY_BACKWARDS.of(tx.output).update({id(fake): fake for fake in (*saved, *tensors_of(*written))})
    if not is_reentrant:
        refuse_saving_inference_tensors(tx, given)
    else:
        results = list(result.items) if is_a(result := unwrapped(result), variables.TupleVariable) else [result]
        nested = [each for each in results if not is_tensor(each)]
        returned, within = (_tensors_in(new_tuple(each)) for each in (results, nested))
        reentrant.refuse_other_gradients(tx, call, given, returned, within)
        reentrant.note_frozen_weights(tx, call, given)


def _remember_inputs(tx: Translator, effects_within: SideEffects) -> None:
    """Torch forgets what was first met inside an `autograd.Function`.

    It would make a second input of such a tensor, and lose each later write to such a list, dictionary or object.
    """
    effects = tx.output.side_effects
    for value in () if effects is effects_within else effects_within.keepalive:
        tracker = effects_within.id_to_variable.get(id(value))
        if tracker is not None and tracker.source is not None and value not in effects:
            effects.id_to_variable[id(value)] = tracker
            effects.keepalive.append(value)


def _bring_out(
    tx: Translator, operator: VariableTracker, instance: Instance, outside: VariableTracker, is_function: bool
) -> VariableTracker:
    """The object that a body returned, now over the operator's result. A reentrant checkpoint is a function too."""
    if instance is not outside and is_within(tx.output.current_tracer, instance.home):
        if not isinstance(operator, higher_order_ops.AutogradFunctionApplyVariable):
            return instance
        # Autograd returns `x.view_as(x)` for an input, so that the input keeps its own history.
        if has_own_torch_function(instance.class_type) or "view_as" in overridden_names(instance.class_type):
            return _viewed_by_own_code(tx, instance, outside)
        if not claimants_among(tx, [instance]):
            return outside
        note_new(tx, view := Instance.over(tx, outside, instance.class_type))
        return view

    def check(part: VariableTracker) -> None:
        if is_new_object(part) or (
            is_a(part, (variables.TensorVariable, variables.SymNodeVariable))
            and not is_within(tx.output.current_tracer, part.as_proxy().tracer)
        ):
            _refuse(instance)

    if instance is not outside:
        VariableTracker.visit(check, (instance.entries, instance.fields, instance.namespace))
    is_made_inside = not is_within(tx.output.current_tracer, instance.home)
    if is_function and is_made_inside and instance.is_view and vars(outside)["requires_grad"]:
        base = base_of(fake_of(outside))
        state_of(tx.output).viewed_by_functions[id(base)] = base
    instance.hold(tx, outside)
    instance.home = tx.output.current_tracer  # To the next body, it is an outer object.
    return instance


def _viewed_by_own_code(tx: Translator, instance: Instance, outside: VariableTracker) -> VariableTracker:
    """Autograd takes whatever object the class makes for the view, and gives it the function's history."""
    view = instance.call_method(tx, "view_as", [instance], {}).realize()
    if view is instance or not is_tensor(view) or layout_of(view) != layout_of(instance):
        _refuse(instance)
    if not is_a(view, Instance):
        return outside
    view.hold(tx, outside)
    return view


def _call_region(
    original: Original, operator: VariableTracker, tx: Translator, args: Arguments, kwargs: Keywords
) -> VariableTracker:
    """In eager a `nested_compile_region` is an ordinary call. Dynamo would offer it to `__torch_function__`."""
    if claimants_among(tx, instances_in(args, kwargs)):
        return args[0].call_function(tx, args[1:], kwargs)
    return original(operator, tx, args, kwargs)


def wrap_operators(seams: Seams) -> None:
    if region := region_operator():
        seams.wrap(region, "call_function", _call_region, ("self", "tx", "args", "kwargs"))
    trace_regions_anew(seams)
    expected = ("sub_args", "tracer", "tx", "set_subgraph_inputs", "description")
    seams.wrap(higher_order_ops, "validate_args_and_maybe_create_graph_inputs", _make_inputs, expected)
    expected = ("tx", "f", "sub_args", "sub_kwargs", "description")
    for name in BODY_TRACERS:
        seams.wrap(higher_order_ops, name, functools.partial(_trace_body, name), expected)
    for name in ("CheckpointHigherOrderVariable", "AutogradFunctionApplyVariable"):
        operator = seams.require(higher_order_ops, name)
        seams.wrap(operator, "call_function", _call_keeping_instances, ("self", "tx", "args", "kwargs"))
