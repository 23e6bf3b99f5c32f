"""A reentrant checkpoint, which in eager is an `autograd.Function` with a backward pass of its own.

Dynamo traces it as any other checkpoint. Where the program could tell, the graph breaks.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NoReturn

import torch
from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.source import Source
from torch._dynamo.variables import VariableTracker
from torch.fx import Node

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import Note, is_fullgraph, proved_wrong
from dynamo_subclass_fix.torch_api.frames import frames_of, is_within
from dynamo_subclass_fix.torch_api.guards import guard_with
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.sources import is_in_frame, without_module_slices
from dynamo_subclass_fix.torch_api.tensors import is_trained_leaf, tensor_property, tensors_of
from dynamo_subclass_fix.torch_api.trackers import Arguments, Translator, is_a, pin, unwrapped
from dynamo_subclass_fix.tracing.backward.assumptions import stay_frozen
from dynamo_subclass_fix.tracing.backward.overrides import current_backward, has_dispatch
from dynamo_subclass_fix.tracing.boundary.journal import assume
from dynamo_subclass_fix.tracing.boundary.written_views import real_input
from dynamo_subclass_fix.tracing.classes import has_own_torch_function, overridden_names
from dynamo_subclass_fix.tracing.python.objects import held_tensors
from dynamo_subclass_fix.tracing.state import is_ours_by_the_end, state_of
from dynamo_subclass_fix.tracing.trackers import Instance, fake_of

#: For each reentrant checkpoint that is being traced, the tracer of the graph around it, and its arguments.
_AROUND_REENTRANT: Note[list[tuple[SubgraphTracer, Arguments]]] = Note("around reentrant checkpoints", list)
_FROZEN: Note[list[Source]] = Note("frozen weights of reentrant checkpoints", list)


@contextlib.contextmanager
def in_reentrant(tx: Translator, arguments: Arguments) -> Iterator[None]:
    _AROUND_REENTRANT.of(tx.output).append((tx.output.current_tracer, list(map(unwrapped, arguments))))
    try:
        yield
    finally:
        _AROUND_REENTRANT.of(tx.output).pop()


#: What the traced code was told, each time that it has asked for the grad mode.
GRAD_MODE_ANSWERS: Note[list[bool]] = Note("answers about the grad mode", list)


def note_question_about_autograd(tx: Translator, tensor: VariableTracker | None = None) -> None:
    """For the grad mode, or a tensor's history. Eager first runs a reentrant body under `no_grad()`, and Dynamo not."""
    if tensor is None:
        GRAD_MODE_ANSWERS.of(tx.output).append(torch.is_grad_enabled())
    if (
        tensor is None
        and current_backward(tx.output)
        and torch.is_grad_enabled()
        and is_ours_by_the_end(tx, note_question_about_autograd)
    ):
        break_graph(Cause.BACKWARD_READS_CHANGE, "a hook asks for the grad mode, which is another in backward")
    if not ((around := _AROUND_REENTRANT.peek(tx.output)) and torch.is_grad_enabled()):
        return
    if tensor is not None:
        proxy = tensor.as_proxy()
        if is_within(around[0][0], proxy.tracer) or proxy.node.op == "placeholder" or not fake_of(tensor).requires_grad:
            return
    asker = next(frame for frame in frames_of(tx) if frame.f_globals.get("__name__") != "torch._tensor")
    if not _chooses_a_faster_way(asker) and is_ours_by_the_end(tx, note_question_about_autograd):
        _refuse("a reentrant checkpoint asks whether autograd records, which eager's does only in its second run")


def _chooses_a_faster_way(frame: Translator) -> bool:
    """Torch's layers do, as does code that may spare itself an `autograd.Function` or asks whether it is compiled."""
    is_torchs = str(frame.f_globals.get("__name__")).startswith("torch.")
    return is_torchs or any(name == "apply" or name.endswith("_compiling") for name in frame.f_code.co_names)


def refuse_reading_a_reentrants_argument(tx: Translator, instance: Instance, name: str) -> None:
    """Eager recomputes on `argument.detach()`, which has no attributes unless the class hands them on."""
    if not _is_an_argument(tx, instance):
        return
    hands_on = has_own_torch_function(instance.class_type) or "detach" in overridden_names(instance.class_type)
    if torch.is_grad_enabled() and not hands_on:
        _refuse(f"a reentrant checkpoint reads `{name}` of an argument, which eager's second run gets detached")


def depend_on_overrides(tx: Translator, overriding: list[Instance]) -> None:
    """Eager's gradient is that of the second run alone, so the overrides of these must fire in it too."""
    if not _AROUND_REENTRANT.peek(tx.output):
        return
    for instance in overriding:
        may_unwrap = has_own_torch_function(instance.class_type) and not state_of(tx.output).class_spreads
        loses_its_class = not has_dispatch(instance) or issubclass(instance.class_type, torch.nn.Parameter)
        if (may_unwrap or loses_its_class) and _is_an_argument(tx, instance):
            _refuse(f"a {instance.class_type.__name__} is an argument of a reentrant checkpoint, which detaches it")
    state_of(tx.output).assumptions.expect_dispatch(True)


def detached_arguments(tx: Translator) -> Arguments:
    return [each for _, given in _AROUND_REENTRANT.peek(tx.output) or () for each in given if is_a(each, Instance)]


def _is_an_argument(tx: Translator, instance: Instance) -> bool:
    return any(instance is each for each in detached_arguments(tx))


def refuse_other_gradients(
    tx: Translator, call: Node, arguments: Arguments, results: Arguments, nested: Arguments
) -> None:
    """The results include those that are nested in a list or the like."""
    if not torch.is_grad_enabled():
        return
    if not any(map(_is_trained, arguments)):
        if any(map(_is_trained, results)):
            _refuse("no argument of a reentrant checkpoint requires grad, so eager gives the weights in it no gradient")
        return
    if any(map(_is_trained, nested)):
        _refuse("a reentrant checkpoint returns a tensor within a container, to which eager passes no gradient")
    _refuse_running_hooks_twice(tx, call, arguments)
    if is_fullgraph(tx):
        return
    untrained = {
        each.as_proxy().node for each in results if fake_of(each).is_floating_point() and not _is_trained(each)
    }

    def is_kept() -> bool:
        return any(each.as_proxy().node in untrained for each in held_tensors(tx.output))

    if untrained and proved_wrong(tx, refuse_other_gradients, is_kept):
        _refuse("a reentrant checkpoint returns a constant, which in eager requires grad")


def _refuse_running_hooks_twice(tx: Translator, call: Node, arguments: Arguments) -> None:
    """Eager's checkpoint has a backward pass of its own, which gives a weight its share of the gradient apart."""
    trained = [node for node in _captured_inputs(call, arguments) if any(f.requires_grad for f in tensors_of(node))]

    def is_shared_and_hooked() -> bool:
        shared = [node for node in trained if len(node.users) > 1]
        if any(_has_hooks(real_input(tx.output, node)) for node in shared):
            return True
        for source in filter(is_in_frame, (_source_of(tx, node) for node in shared)):
            guard_with(source, lambda weight: not _has_hooks(weight), lambda place: f"{place} has no hook")
        return False

    # The graph does not show whether the body also reaches an argument by another name.
    given = (each.real for each in arguments if is_a(each, Instance) and each.real is not None)
    is_given = not is_fullgraph(tx) and any(is_trained_leaf(real) and _has_hooks(real) for real in given)
    if is_given or proved_wrong(tx, _refuse_running_hooks_twice, is_shared_and_hooked):
        _refuse("a weight with a hook is used in a reentrant checkpoint and elsewhere, so eager runs the hook twice")


def _captured_inputs(call: Node, arguments: Arguments) -> list[Node]:
    """The inputs of the graph that the body uses without being passed them."""
    given = {each.as_proxy().node for each in arguments}
    return [node for node in call.all_input_nodes if "grapharg" in node.meta and node not in given]


def _source_of(tx: Translator, node: Node) -> Source:
    holder = state_of(tx.output).inputs.get(id(real_input(tx.output, node)), node.meta["grapharg"])
    return without_module_slices(holder.source)


def _has_hooks(weight: torch.Tensor) -> bool:
    """Those of the program. Ours may run any number of times."""
    tables = (tensor_property(weight, name) or {} for name in ("_backward_hooks", "_post_accumulate_grad_hooks"))
    modules = (str(getattr(hook, "__module__", "")) for table in tables for hook in table.values())
    return any(not module.startswith("dynamo_subclass_fix.") for module in modules)


def note_frozen_weights(tx: Translator, call: Node, arguments: Arguments) -> None:
    """Eager records only the second run, and so trains a weight that has come to require grad by then."""
    inputs = _captured_inputs(call, arguments)
    frozen = (
        node for node in inputs for fake in tensors_of(node) if fake.is_floating_point() and not fake.requires_grad
    )
    weights = [
        _source_of(tx, node) for node in frozen if issubclass(type(real_input(tx.output, node)), torch.nn.Parameter)
    ]
    weights += [
        pin(tx, each) for each in _built_in_weights(tx, call) if each.is_floating_point() and not each.requires_grad
    ]
    _FROZEN.of(tx.output).extend(weights if torch.is_grad_enabled() else ())


def _built_in_weights(tx: Translator, call: Node) -> Iterator[torch.nn.Parameter]:
    """Those of the modules that Dynamo specialises on, as it does on 2.4. They are no inputs of the graph."""
    parts = tx.output.nn_modules
    for part in (parts.get(str(node.target)) for node in call.all_input_nodes if node.op == "get_attr"):
        weights = part.parameters() if isinstance(part, torch.fx.GraphModule) else [part]
        yield from (each for each in weights if type(each) is torch.nn.Parameter)


def assume_weights_stay_frozen(tx: Translator) -> None:
    """Call this when the graph ends."""
    if weights := _FROZEN.peek(tx.output):
        assume(tx, stay_frozen, weights)


def _is_trained(tensor: VariableTracker) -> bool:
    """On old releases only the tracker knows it of the result of an `autograd.Function`."""
    return fake_of(tensor).requires_grad or bool(vars(tensor).get("requires_grad"))


def _refuse(happened: str) -> NoReturn:
    break_graph(Cause.RECOMPUTED, happened, "Pass use_reentrant=False")
