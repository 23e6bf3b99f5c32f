"""Writes and saves that eager refuses, and fakes do not. Past a graph break they raise at their own place."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch._dynamo.output_graph import OutputGraph
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import Note, is_fullgraph, proved_wrong
from dynamo_subclass_fix.torch_api.memory import static_place, steps_in_one_memory
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.targets import bare_name, is_reshaping, targets_of
from dynamo_subclass_fix.torch_api.tensors import (
    base_of,
    has_history,
    is_no_grad_view,
    is_trained_leaf,
    is_view_with_fixed_history,
    storages_of,
    tensors_of,
)
from dynamo_subclass_fix.torch_api.trackers import Arguments, Translator
from dynamo_subclass_fix.tracing.backward.saved import SavedTensors
from dynamo_subclass_fix.tracing.boundary.inference import (
    is_in_inference_mode,
    made_in_inference_mode,
    switches_inference_mode,
)
from dynamo_subclass_fix.tracing.boundary.written_views import has_untrained_base, real_input
from dynamo_subclass_fix.tracing.dispatch.data import leaves_with_new_data, refuse_write_before_use
from dynamo_subclass_fix.tracing.python.objects import held_tensors
from dynamo_subclass_fix.tracing.state import follows_an_instance, has_met_a_subclass, state_of
from dynamo_subclass_fix.tracing.trackers import fake_of

#: Eager lets these write to an expanded tensor, some with a warning.
_MAY_WRITE_TO_EXPANDED = ("fill", "zero", "masked_fill", "index_fill", "index_put", "setitem", "triu", "tril")


class _Protected(NamedTuple):
    #: The ids of the bases to whose views autograd records no write.
    from_autograd: set[int]
    #: The memory of inference tensors.
    outside_inference: set[int]


_PROTECTED: Note[_Protected | None] = Note("protected", lambda: None)


def _protected(output: OutputGraph) -> _Protected:
    """Ask this when the graph ends."""
    if (found := _PROTECTED.peek(output)) is not None:
        return found
    graph = output.root_tracer.graph
    found = _Protected(set(map(id, leaves_with_new_data(output))), made_in_inference_mode(graph))
    for node in (node for node in graph.nodes if node.op == "placeholder"):
        for fake in tensors_of(node) if isinstance(real := real_input(output, node), Tensor) else ():
            if is_view_with_fixed_history(real) or (fake.requires_grad and is_trained_leaf(base_of(real))):
                found.from_autograd.add(id(base_of(fake)))
            with torch._C.DisableTorchFunction():
                found.outside_inference.update(storages_of(fake) if Tensor.is_inference(real) else ())
    _PROTECTED.set(output, found)
    return found


def note_write(tx: Translator, target: Node) -> None:
    output, fake = tx.output, target.meta.get("example_value")
    if not isinstance(fake, Tensor) or output.current_tracer is not output.root_tracer or is_in_inference_mode(output):
        return
    refuse_write_before_use(tx, target)
    base, memory, has_grad = base_of(fake), storages_of(fake), torch.is_grad_enabled()
    is_recorded = has_grad and fake.requires_grad
    is_of_leaf = is_trained_leaf(base)  # Old releases do not run an assignment to an item on the fake.

    def fails() -> bool:
        if not follows_an_instance(output):
            return False
        # Under `no_grad()` the write succeeds, and autograd then refuses to use the view.
        if (has_grad or not is_fullgraph(tx)) and id(base) in state_of(output).viewed_by_functions:
            return True
        if has_grad and fake.requires_grad and _is_viewed_without_grad(output, target):
            return True
        from_autograd, outside_inference = _protected(output)
        return (is_recorded and (is_of_leaf or id(base) in from_autograd)) or bool(memory & outside_inference)

    if proved_wrong(tx, note_write, fails):
        break_graph(Cause.FAILS_IN_EAGER, "the program writes to an inference tensor, or where autograd forbids it")
    if is_of_leaf and not has_grad and has_met_a_subclass(output) and _is_in_a_given_view(output, target):
        _refuse_rebasing_views(tx, base)


def _is_viewed_without_grad(output: OutputGraph, target: Node) -> bool:
    if target.op != "placeholder":
        return id(target.meta["example_value"]) in state_of(output).viewed_without_grad
    with torch._C.DisableTorchFunction():
        return is_no_grad_view(real_input(output, target))


def _is_in_a_given_view(output: OutputGraph, target: Node) -> bool:
    """Whether it lies in an input that is a view of a tensor which requires no grad."""
    inputs = (node for node in steps_in_one_memory(target) if node.op == "placeholder")
    return any(has_untrained_base(output, node) for node in inputs)


def _refuse_rebasing_views(tx: Translator, leaf: Tensor) -> None:
    """After a write, eager takes a view's history anew from its base, and so passes by a leaf that is a view itself."""

    def is_passed_by() -> bool:
        return any(base_of(fake) is leaf and has_history(fake) for fake in map(fake_of, held_tensors(tx.output)))

    if proved_wrong(tx, _refuse_rebasing_views, is_passed_by):
        break_graph(Cause.TENSOR_PROPERTY, "a leaf that is itself a view is written, and a view of it is kept")


def refuse_saving_inference_tensors(tx: Translator, arguments: Arguments) -> None:
    """For the arguments of a checkpoint, which eager saves whether or not any is trained."""
    memory = set().union(*(storages_of(fake_of(each)) for each in arguments))
    _refuse_if_saved(tx, lambda: memory)


def note_step(tx: Translator, node: Node) -> None:
    """Newer releases make ordinary fakes in inference mode, which autograd then agrees to save."""
    if switches_inference_mode(tx.output.root_tracer.graph):
        _refuse_if_saved(tx, lambda: SavedTensors.of(tx.output).memory_saved_by([node]))


def _refuse_if_saved(tx: Translator, saved_memory: Callable[[], set[int]]) -> None:
    def fails() -> bool:
        return follows_an_instance(tx.output) and bool(_protected(tx.output).outside_inference & saved_memory())

    if torch.is_grad_enabled() and not is_in_inference_mode(tx.output) and proved_wrong(tx, _refuse_if_saved, fails):
        break_graph(Cause.FAILS_IN_EAGER, "autograd would have to save an inference tensor")


def refuse_writing_over_itself(tx: Translator, write: Node) -> None:
    """The target may be expanded, or partly overlap an operand. Eager looks for this only where it is plain."""
    if len(written := tensors_of(*(targets := targets_of(write)))) != 1 or is_reshaping(write):
        return
    target, operands = written[0], tensors_of(*(each for each in write.all_input_nodes if each not in targets))
    sharers = [each for each in operands if storages_of(each) & storages_of(target)]
    if write.target is operator.setitem:
        if not (sharers and type(target) is FakeTensor and _selects_a_view(write.args[1])):
            return
        with target.fake_mode, torch.no_grad():
            target = target[write.args[1]]
    if (place := static_place(target)) is None:
        return
    is_expanded = any(size > 1 and not stride for size, stride in zip(target.shape, target.stride()))
    others = (other for other in map(static_place, sharers) if other and other != place)
    is_refused = is_expanded and not (is_fullgraph(tx) and bare_name(write) in _MAY_WRITE_TO_EXPANDED)
    if is_refused or any(other[0] < place[1] and place[0] < other[1] for other in others):
        break_graph(Cause.FAILS_IN_EAGER, f"the target of `{bare_name(write)}` overlaps itself or an operand")


def _selects_a_view(index: object) -> bool:
    if isinstance(index, (tuple, slice)):
        return all(map(_selects_a_view, index if isinstance(index, tuple) else (index.start, index.stop, index.step)))
    return index is None or index is Ellipsis or type(index) is int
