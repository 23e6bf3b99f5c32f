"""Eager's `checkpoint` runs its body again in the backward pass. A compiled one only computes the same values again."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator

import torch
from torch.fx import Graph, Node

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import Note, is_fullgraph, proved_wrong
from dynamo_subclass_fix.torch_api.dispatch_state import subclass_dispatch_enabled
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.targets import memory_written_by, targets_of
from dynamo_subclass_fix.torch_api.tensors import memory_of, storages_of, tensors_of, times_written
from dynamo_subclass_fix.torch_api.trackers import Arguments, Translator
from dynamo_subclass_fix.tracing.backward import reentrant
from dynamo_subclass_fix.tracing.backward.local_state import noting_local_state
from dynamo_subclass_fix.tracing.backward.overrides import RECOMPUTED, RecomputedBody, has_dispatch
from dynamo_subclass_fix.tracing.backward.saved import SavedTensors, saves_after
from dynamo_subclass_fix.tracing.backward.settings import noting_settings
from dynamo_subclass_fix.tracing.classes import has_own_torch_function, overridden_names
from dynamo_subclass_fix.tracing.python.objects import held_tensors
from dynamo_subclass_fix.tracing.state import is_ours_by_the_end, state_of
from dynamo_subclass_fix.tracing.trackers import Instance, fake_of, instances_in
from dynamo_subclass_fix.tracing.watching import noting_draws

_OVERWRITES = ("copy_", "fill_", "zero_")
_LAST_WRITES: Note[dict[int, int]] = Note("position of the last write to each storage", dict)


@contextlib.contextmanager
def tracing_a_body(tx: Translator, given: Arguments) -> Iterator[None]:
    """`given` has the function and its arguments."""
    outer, draws = RECOMPUTED.peek(tx.output), len(tx.output.random_calls)
    RECOMPUTED.set(tx.output, body := RecomputedBody(reentrant.detached_arguments(tx)))
    try:
        with noting_settings(), noting_local_state(tx, given, is_checkpoint=True):
            yield
    finally:
        RECOMPUTED.set(tx.output, outer)
    if len(tx.output.random_calls) > draws and is_ours_by_the_end(tx, refusing_to_draw):
        break_graph(Cause.RECOMPUTED, "a checkpoint calls Python's `random`, whose numbers eager then draws anew")
    if not (body.overriding or body.calls_otherwise or body.altered):
        return

    def may_be_the_loss() -> bool:
        made = (each for each in instances_in(held_tensors(tx.output)) if each.real is None)
        return any(has_dispatch(each) and fake_of(each).requires_grad for each in made)

    if not is_fullgraph(tx) and proved_wrong(tx, tracing_a_body, may_be_the_loss):
        happened = "an override matters within a checkpoint, and fires in eager's second run only if the loss is plain"
        break_graph(Cause.RECOMPUTED, happened, "Return a plain tensor")
    reentrant.depend_on_overrides(tx, body.overriding)
    # A second run that is not reentrant gives only what is saved.
    if body.calls_otherwise or saves_after(body.altered):
        state_of(tx.output).assumptions.expect_dispatch(True)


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


def refuse_repeated_writes(tx: Translator, body: Graph) -> None:
    """Eager makes them twice, as to the running statistics of a batch norm."""
    writes = [(node, target) for node in body.nodes for target in targets_of(node)]
    if not (writes and torch.is_grad_enabled() and any(fake.requires_grad for fake in tensors_of(*body.nodes))):
        return
    outer = tensors_of(*(node for node in body.nodes if node.op in ("placeholder", "get_attr")))
    memory = set().union(*map(storages_of, outer))

    def is_repeated(write: Node, target: Node) -> bool:
        is_harmless = write.target in _OVERWRITES and len(target.users) == 1 and target.op == "placeholder"
        return any(storages_of(fake) & memory for fake in tensors_of(target)) and not (is_harmless and is_fullgraph(tx))

    if any(itertools.starmap(is_repeated, writes)) and is_ours_by_the_end(tx, refuse_repeated_writes):
        break_graph(Cause.RECOMPUTED, "a tensor from outside is written within `checkpoint`, which eager does twice")


@contextlib.contextmanager
def refusing_to_draw(tx: Translator) -> Iterator[None]:
    """With `preserve_rng_state=False`, eager's second run draws other numbers than its first."""
    with noting_draws(tx) as draws:
        yield
    if torch.is_grad_enabled() and any(draws) and is_ours_by_the_end(tx, refusing_to_draw):
        happened = "a checkpoint that does not preserve the state of the generator draws random numbers"
        break_graph(Cause.RECOMPUTED, happened, "Leave `preserve_rng_state` on")


def refuse_later_write(tx: Translator, call: Node) -> None:
    """Eager would recompute with the new values, or refuse to. The compiler keeps the old ones."""
    memory, counts = memory_of(*call.all_input_nodes), list(map(times_written, call.all_input_nodes))

    def is_written() -> bool:
        positions = SavedTensors.of(tx.output).positions
        if (last_writes := _LAST_WRITES.peek(tx.output)) is None:
            last_writes = {each: at for node, at in positions.items() for each in memory_written_by([node])}
            _LAST_WRITES.set(tx.output, last_writes)
        is_named = call in positions and any(last_writes.get(each, 0) > positions[call] for each in memory)
        return is_named or list(map(times_written, call.all_input_nodes)) != counts

    if (
        torch.is_grad_enabled()
        and any(fake.requires_grad for fake in tensors_of(call))
        and proved_wrong(tx, refuse_later_write, is_written)
    ):
        break_graph(Cause.RECOMPUTED, "a tensor that a checkpoint has used is written afterwards", "Write to a clone")
