"""Hooks and `retain_grad()` on plain tensors beside an instance. Torch alone is right, as it breaks sooner.

A compiled graph is one step for autograd, so a hook on a value within it sees only the gradient from outside.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from torch._dynamo.exc import Unsupported
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables import VariableTracker
from torch.fx import Graph, Node

from dynamo_subclass_fix.torch_api.autograd import is_autograd_compiled
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import Lifetime, Note, is_fullgraph, proved_wrong
from dynamo_subclass_fix.torch_api.memory import is_in_an_input, steps_in_one_memory, written_memory
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.targets import memory_written_by
from dynamo_subclass_fix.torch_api.tensors import has_history, storages_of, tensors_of
from dynamo_subclass_fix.torch_api.trackers import Original, Translator, const, known_value
from dynamo_subclass_fix.tracing.backward.lookahead import values_of_keyword
from dynamo_subclass_fix.tracing.python.objects import held_tensors
from dynamo_subclass_fix.tracing.state import state_of
from dynamo_subclass_fix.tracing.trackers import fake_of

WATCHING_METHODS = ("register_hook", "retain_grad")
_BREAKS_TO_WATCH = Note("breaks to watch a gradient", bool, Lifetime.FRAME)
_DIFFERENTIATES_TWICE = Note("differentiates twice", bool, Lifetime.FRAME)


def watch_gradient(
    tx: Translator, tensor: VariableTracker, name: str, stock: Callable[[], VariableTracker]
) -> VariableTracker:
    refuse_watching_after_use(tx, tensor)
    with _noting_a_break(tx):
        if name != "retain_grad":
            if _is_view_of_an_input(tx, tensor) and (not is_fullgraph(tx) or _is_kept(tx, tensor)):
                break_graph(Cause.TENSOR_PROPERTY, "a hook is registered on a view of an input")
            return stock()
        if (fake := fake_of(tensor)).requires_grad and not has_history(fake):
            return const(None)  # A leaf keeps its gradient anyway.
        break_graph(Cause.TENSOR_PROPERTY, "`retain_grad` is called on a tensor")


def _is_view_of_an_input(tx: Translator, tensor: VariableTracker) -> bool:
    is_made = tensor.source is None and tensor.as_proxy().node.op != "placeholder"
    return is_made and is_in_an_input(tx.output.root_tracer.graph, fake_of(tensor))


def _is_kept(tx: Translator, view: VariableTracker) -> bool:
    """If the graph returns such a view, or a view of it, the compiler remakes that without the hook."""
    node = view.as_proxy().node

    def is_returned() -> bool:
        return any(node in steps_in_one_memory(each.as_proxy().node) for each in held_tensors(tx.output))

    return proved_wrong(tx, _is_kept, is_returned)


def refuse_watching_after_use(tx: Translator, tensor: VariableTracker) -> None:
    """Newer releases would trace a hook, and give it the gradient of the later uses alone."""
    if _is_used(tensor.as_proxy().node) and not is_autograd_compiled():
        with _noting_a_break(tx):
            break_graph(Cause.TENSOR_PROPERTY, "the gradient of a value is watched after the graph has used the value")
    if _is_an_input_with_new_history(tx, tensor):
        with _noting_a_break(tx):
            break_graph(Cause.TENSOR_PROPERTY, "the gradient of an input is watched, and the graph writes to it")


def _is_an_input_with_new_history(tx: Translator, tensor: VariableTracker) -> bool:
    """Dynamo registers its hook after the graph, and so on the history that it has by then."""
    fake = fake_of(tensor)

    def is_written() -> bool:
        return has_history(fake) and bool(storages_of(fake) & written_memory(tx.output.root_tracer.graph))

    return tensor.source is not None and proved_wrong(tx, _is_an_input_with_new_history, is_written)


def is_rewritten_view(tx: Translator, tensor: VariableTracker) -> bool:
    """Most instances are views, which a write gives another history without their hooks. A traced one would fire."""
    memory, graph = storages_of(fake_of(tensor)), tx.output.current_tracer.graph
    earlier = set(graph.nodes)

    def is_written() -> bool:
        if not tx.output.root_tx.current_instruction.opname.startswith("RETURN_"):
            return True  # The graph ends at a break, which the write may follow.
        return bool(memory & memory_written_by(node for node in graph.nodes if node not in earlier))

    return proved_wrong(tx, is_rewritten_view, is_written)


def _is_used(node: Node) -> bool:
    """Whether the graph has computed this value, and has passed a gradient to it by any of the nodes that hold it."""
    holders, fake = [node], node.meta.get("example_value")
    for holder in holders:  # Such calls as `float()` and `relu_()` return the very object.
        near = (*holder.all_input_nodes, *holder.users)
        holders += [each for each in near if each.meta.get("example_value") is fake and each not in holders]
    users = {user for holder in holders for user in holder.users}.difference(holders)
    is_computed = all(holder.op != "placeholder" for holder in holders)
    return is_computed and any(result.requires_grad for result in tensors_of(*users))


def read_method(original: Original, tensor: VariableTracker, tx: Translator) -> VariableTracker:
    """Newer releases break at the mere mention of `retain_grad`."""
    with _noting_a_break(tx):
        return original(tensor, tx)


@contextlib.contextmanager
def _noting_a_break(tx: Translator) -> Iterator[None]:
    try:
        yield
    except Unsupported:
        _BREAKS_TO_WATCH.set(tx.output, True)
        raise


def note_create_graph(tx: Translator, value: VariableTracker) -> None:
    """For a call with that keyword, at which the graph is about to break."""
    _DIFFERENTIATES_TWICE.set(tx.output, _may_be_true(value))


def _may_be_true(value: VariableTracker | None) -> bool:
    return value is None or known_value(value.realize()) is not False


def may_be_differentiated_twice(output: OutputGraph, graph: Graph) -> bool:
    """As by a gradient penalty, which stock torch may get right by compiling nothing."""
    if not output.compile_subgraph_reason.graph_break:
        return False
    is_known, ahead = _DIFFERENTIATES_TWICE.peek(output), values_of_keyword(output.root_tx, "create_graph")
    if not (any(map(_may_be_true, ahead)) if is_known is None else is_known):
        return False
    return any(map(has_history, tensors_of(*list(graph.nodes)[-1].all_input_nodes)))


def has_watched_activation(output: OutputGraph, graph: Graph) -> bool:
    """Whether the graph hands a value that it has used to code that may ask for its gradient.

    An instance is made after the graph, and so is no step on the way to the other results. If there may be one, this
    has Dynamo leave the whole frame to eager.
    """
    names = set(output.root_tx.f_code.co_names)
    is_asked = _BREAKS_TO_WATCH.peek(output) or not names.isdisjoint(WATCHING_METHODS) or {"autograd", "grad"} <= names
    if not (is_asked and output.compile_subgraph_reason.graph_break):
        return False
    results = list(graph.nodes)[-1].all_input_nodes
    trained = [node for node in results if any(fake.requires_grad for fake in tensors_of(node))]
    # If the loss needs only one result of a compiled graph, a hook on another is called with None.
    if not any(map(_is_used, trained)) and not (_BREAKS_TO_WATCH.peek(output) and trained[1:]):
        return False
    if state_of(output).instances_made:
        break_graph(Cause.TENSOR_PROPERTY, "the gradient of an instance may be watched after the graph has used it")
    return True
