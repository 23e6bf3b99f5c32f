"""Eager's `checkpoint` runs its body again in the backward pass. A compiled one only computes the same values again."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.variables import VariableTracker
from torch.fx import Graph, Node

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import Note, is_fullgraph
from dynamo_subclass_fix.torch_api.dispatch_state import subclass_dispatch_enabled
from dynamo_subclass_fix.torch_api.frames import frames_of, is_within
from dynamo_subclass_fix.torch_api.memory import is_writing
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.tensors import storages_of, tensors_of
from dynamo_subclass_fix.torch_api.trackers import Arguments, Translator, unwrapped
from dynamo_subclass_fix.tracing.classes import has_own_torch_function, overridden_names
from dynamo_subclass_fix.tracing.dispatch.data import is_ours_by_the_end
from dynamo_subclass_fix.tracing.state import state_of
from dynamo_subclass_fix.tracing.trackers import Instance, fake_of

_OVERWRITES = ("copy_", "fill_", "zero_")
#: For each reentrant checkpoint that is being traced, the tracer of the graph around it, and its arguments.
_AROUND_REENTRANT: Note[list[tuple[SubgraphTracer, Arguments]]] = Note("around reentrant checkpoints", list)


@contextlib.contextmanager
def in_reentrant(tx: Translator, arguments: Arguments) -> Iterator[None]:
    _AROUND_REENTRANT.of(tx.output).append((tx.output.current_tracer, list(map(unwrapped, arguments))))
    try:
        yield
    finally:
        _AROUND_REENTRANT.of(tx.output).pop()


def note_question_about_autograd(tx: Translator, tensor: VariableTracker | None = None) -> None:
    """For the grad mode, or a tensor's history. Eager first runs a reentrant body under `no_grad()`, and Dynamo not."""
    if not ((around := _AROUND_REENTRANT.peek(tx.output)) and torch.is_grad_enabled()):
        return
    if tensor is not None:
        proxy = tensor.as_proxy()
        if is_within(around[0][0], proxy.tracer) or proxy.node.op == "placeholder" or not fake_of(tensor).requires_grad:
            return
    asker = next(frame for frame in frames_of(tx) if frame.f_globals.get("__name__") != "torch._tensor")
    if not _chooses_a_faster_way(asker) and is_ours_by_the_end(tx, note_question_about_autograd):
        happened = "a reentrant checkpoint asks whether autograd records, which eager's does only in its second run"
        break_graph(Cause.RECOMPUTED, happened, "Pass use_reentrant=False")


def _chooses_a_faster_way(frame: Translator) -> bool:
    """Torch's layers do, as does code that may spare itself an `autograd.Function` or asks whether it is compiled."""
    is_torchs = str(frame.f_globals.get("__name__")).startswith("torch.")
    return is_torchs or any(name == "apply" or name.endswith("_compiling") for name in frame.f_code.co_names)


def refuse_what_recomputing_shows(tx: Translator, given: list[Instance]) -> None:
    """Eager compares these properties with those of what it recomputes, and may then raise.

    It also recomputes with dispatch as the backward pass has it, so an override that is off now may fire then.
    """
    state = state_of(tx.output)
    unusual = {cls for cls in state.classes if overridden_names(cls) & {"shape", "dtype", "device"}}
    if torch.is_grad_enabled() and not subclass_dispatch_enabled(tx):
        unusual.update(filter(has_own_torch_function, state.classes))
    for each in (*given, *state.inputs.values()) if unusual else ():
        is_used = any(isinstance(user.target, torch._ops.HigherOrderOperator) for user in each.as_proxy().node.users)
        if each.class_type in unusual and is_used:
            happened = f"the overrides of a {each.class_type.__name__} would run again when `checkpoint` recomputes"
            break_graph(Cause.RECOMPUTED, happened, "Pass `tensor.as_subclass(torch.Tensor)`")


def refuse_gradients_of_reentrant(arguments: Arguments, results: Arguments, nested: Arguments) -> None:
    """Eager's records nothing unless an argument requires grad, and nothing for a result within a list or the like."""

    def is_trained(tensor: VariableTracker) -> bool:
        # On old releases only the tracker knows it of the result of an `autograd.Function`.
        return fake_of(tensor).requires_grad or bool(vars(tensor).get("requires_grad"))

    if torch.is_grad_enabled() and any(map(is_trained, results)) and not any(map(is_trained, arguments)):
        happened = "no argument of a reentrant checkpoint requires grad, so eager gives the weights in it no gradient"
        break_graph(Cause.RECOMPUTED, happened, "Pass use_reentrant=False")
    if torch.is_grad_enabled() and any(map(is_trained, nested)):
        happened = "a reentrant checkpoint returns a tensor within a container, to which eager passes no gradient"
        break_graph(Cause.RECOMPUTED, happened, "Pass use_reentrant=False")


def refuse_reading_a_reentrants_argument(tx: Translator, instance: Instance, name: str) -> None:
    """Eager recomputes on `argument.detach()`, which has no attributes unless the class hands them on."""
    if not any(instance is each for _, given in _AROUND_REENTRANT.peek(tx.output) or () for each in given):
        return
    hands_on = has_own_torch_function(instance.class_type) or "detach" in overridden_names(instance.class_type)
    if torch.is_grad_enabled() and not hands_on:
        happened = f"a reentrant checkpoint reads `{name}` of an argument, which eager's second run gets detached"
        break_graph(Cause.RECOMPUTED, happened, "Pass use_reentrant=False")


def refuse_repeated_writes(tx: Translator, body: Graph) -> None:
    """Eager makes them twice, as to the running statistics of a batch norm."""
    writes = [node for node in body.nodes if is_writing(node) and node.all_input_nodes]
    if not (writes and torch.is_grad_enabled() and any(fake.requires_grad for fake in tensors_of(*body.nodes))):
        return
    outer = tensors_of(*(node for node in body.nodes if node.op in ("placeholder", "get_attr")))
    memory = set().union(*map(storages_of, outer))

    def is_repeated(write: Node) -> bool:
        target = write.all_input_nodes[0]
        is_harmless = write.target in _OVERWRITES and len(target.users) == 1 and target.op == "placeholder"
        return any(storages_of(fake) & memory for fake in tensors_of(target)) and not (is_harmless and is_fullgraph(tx))

    if any(map(is_repeated, writes)) and is_ours_by_the_end(tx, refuse_repeated_writes):
        break_graph(Cause.RECOMPUTED, "a tensor from outside is written within `checkpoint`, which eager does twice")
