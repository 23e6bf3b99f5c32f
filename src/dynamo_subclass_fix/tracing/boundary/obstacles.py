"""Graphs that a backend would accept, and then get wrong or fail on during the call. They run uncompiled."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo.output_graph import OutputGraph
from torch.fx import Graph, GraphModule, Node

from dynamo_subclass_fix.torch_api.memory import assigns_data, is_in_an_input, may_overlap
from dynamo_subclass_fix.torch_api.targets import called_name, is_in_place
from dynamo_subclass_fix.torch_api.tensors import (
    base_of,
    has_history,
    is_no_grad_view,
    is_trained_leaf,
    memory_of,
    storages_of,
    tensor_property,
    tensors_of,
    times_written,
)
from dynamo_subclass_fix.tracing.backward.activations import has_watched_activation, may_be_differentiated_twice
from dynamo_subclass_fix.tracing.backward.saved import has_overwritten_a_save
from dynamo_subclass_fix.tracing.boundary.aliases import inputs_behind_operands
from dynamo_subclass_fix.tracing.boundary.cast_leaves import outdates_a_cast
from dynamo_subclass_fix.tracing.boundary.function_views import loses_a_backward
from dynamo_subclass_fix.tracing.boundary.inference import IS_CALLED_IN_INFERENCE_MODE, switches_inference_mode
from dynamo_subclass_fix.tracing.boundary.old_releases import loses_a_requires_grad, returns_a_written_leaf
from dynamo_subclass_fix.tracing.boundary.sharing import overlap_beyond_the_compiler, written_inputs
from dynamo_subclass_fix.tracing.boundary.unused import nodes_in_use
from dynamo_subclass_fix.tracing.boundary.written_views import has_untrained_base, peculiarity_of, real_input
from dynamo_subclass_fix.tracing.classes import is_users_wrapper
from dynamo_subclass_fix.tracing.dispatch.data import is_written_through_data
from dynamo_subclass_fix.tracing.dispatch.failures import may_raise_when_run
from dynamo_subclass_fix.tracing.state import state_of


def known_obstacle(output: OutputGraph, module: GraphModule) -> str | None:
    """A clause that says what is in the way, if anything is."""
    reasons = (reason for is_met, reason in _OBSTACLES.items() if is_met(output, module.graph))
    peculiarities = (peculiarity_of(real_input(output, node)) for node in written_inputs(output))
    writes = (f"the graph writes to {each}" for each in peculiarities if each)
    errors = (f"`{name}` may raise, and its result is not used" for name in _dropped_errors(module.graph))
    return next(itertools.chain(reasons, writes, errors), None)


def _dropped_errors(graph: Graph) -> Iterator[object]:
    if fallible := [node for node in graph.nodes if may_raise_when_run(node.target)]:
        own = memory_of(*fallible)  # A write to a result is no use of it.
        in_use = nodes_in_use(graph, lambda node: not any(storages_of(fake) & own for fake in tensors_of(node)))
        yield from (getattr(node.target, "__name__", node.target) for node in fallible if node not in in_use)


def _writes_to_overlapping_inputs(output: OutputGraph, graph: Graph) -> bool:
    return overlap_beyond_the_compiler(output, [argument.example for argument in output.graphargs])


def _writes_to_an_inference_input(output: OutputGraph, graph: Graph) -> bool:
    if not switches_inference_mode(graph) or torch.is_inference_mode_enabled():
        return False
    return any(torch.Tensor.is_inference(real_input(output, node)) for node in written_inputs(output))


def _writes_to_data_of_a_leafs_view(output: OutputGraph, graph: Graph) -> bool:
    written = ((node, real_input(output, node)) for node in written_inputs(output))
    views = (node for node, real in written if has_history(real) and is_trained_leaf(base_of(real)))
    return any(is_written_through_data(output, node) for node in views)


def _calls_a_hook_with_none(output: OutputGraph, graph: Graph) -> bool:
    """An input that gets no gradient is otherwise detached, but an alias cannot take an assignment in its stead."""
    assigned = (node.args[0] for node in graph.nodes if assigns_data(node))
    reals = (real_input(output, node) for node in assigned if node.op == "placeholder")
    trained = [real for real in reals if tensor_property(real, "requires_grad")]
    may_register = output.side_effects.tensor_hooks or "register_hook" in output.root_tx.f_code.co_names
    if not any(may_register or tensor_property(real, "_backward_hooks") for real in trained):
        return False
    return any(map(has_history, tensors_of(*list(graph.nodes)[-1].all_input_nodes)))


def _views_a_leaf_that_is_a_view(output: OutputGraph, graph: Graph) -> bool:
    """Such a view from `no_grad()` requires grad only if the leaf's base does, which its stand-in does not have."""
    bases = {id(base_of(fake)) for fake in tensors_of(*graph.nodes) if is_no_grad_view(fake) and fake.requires_grad}
    inputs = (node for node in graph.nodes if node.op == "placeholder" and id(node.meta.get("example_value")) in bases)
    return any(has_untrained_base(output, node) for node in inputs)


def _outdates_a_view_in_inference_mode(output: OutputGraph, graph: Graph) -> bool:
    """Autograd refuses to use such a view of a trained tensor. The compiler would make it after the write."""
    written = written_inputs(output) if IS_CALLED_IN_INFERENCE_MODE.get() else ()
    trained = [node for node in written if tensor_property(real_input(output, node), "requires_grad")]
    memory, whole = memory_of(*trained), set(map(id, tensors_of(*trained)))
    results = tensors_of(*list(graph.nodes)[-1].all_input_nodes) if trained else ()
    return any(id(fake) not in whole and storages_of(fake) & memory for fake in results)


def _gives_operators_both_forms(output: OutputGraph, graph: Graph) -> bool:
    operands = state_of(output).given_to_operators
    return bool(operands) and any(id(real_input(output, node)) in operands for node in inputs_behind_operands(graph))


def _returns_a_trained_alias(output: OutputGraph, graph: Graph) -> bool:
    """AOTAutograd would remake it from the input, which has not gained that history."""
    nodes = list(graph.nodes)
    inputs = tensors_of(*(node for node in nodes if node.op == "placeholder"))
    for fake in filter(has_history, tensors_of(*filter(times_written, nodes[-1].all_input_nodes))):
        sharers = [each for each in inputs if storages_of(each) & storages_of(fake)]
        if sharers and not any(each.requires_grad and base_of(each) is base_of(fake) for each in sharers):
            return True
    return False


def _writes_to_lists(graph: Graph) -> list[Any]:
    return [node for node in graph.nodes if node.args and isinstance(node.args[0], (list, tuple)) and is_in_place(node)]


def _records_a_write_to_viewed_list(output: OutputGraph, graph: Graph) -> bool:
    """AOTAutograd would leave the views without that history."""
    lists = (node.args[0] for node in _writes_to_lists(graph))
    bases = {id(base_of(fake)) for targets in lists for fake in tensors_of(*targets) if has_history(fake)}
    fakes = tensors_of(*graph.nodes) if bases else ()
    return any(base_of(fake) is not fake and id(base_of(fake)) in bases for fake in fakes)


def _writes_to_a_list_that_overlaps(output: OutputGraph, graph: Graph) -> bool:
    """Eager writes the items in turn, and AOTAutograd computes them all from the old values."""
    for node in _writes_to_lists(graph):
        earlier: dict[int, list[torch.Tensor]] = collections.defaultdict(list)
        for at, target in enumerate(node.args[0]):
            items = (each[at] if isinstance(each, (list, tuple)) and each[at:] else each for each in node.args)
            fakes = tensors_of(*(item for item in items if isinstance(item, Node)))
            if any(may_overlap(fake, other) for fake in fakes for each in storages_of(fake) for other in earlier[each]):
                return True
            for fake in tensors_of(target):
                for storage in storages_of(fake):
                    earlier[storage].append(fake)
    return False


def _resizes_a_storage(output: OutputGraph, graph: Graph) -> bool:
    """AOTAutograd moves that to the end of the graph, so the steps before may use memory that is not there."""
    return any(called_name(node).startswith("resize_storage_bytes_") for node in graph.nodes)


def _loses_a_version(output: OutputGraph, graph: Graph) -> bool:
    """AOTAutograd turns a write into a new tensor, whose count starts at zero."""
    if "_version" not in output.root_tx.f_code.co_names or not output.compile_subgraph_reason.graph_break:
        return False
    written = filter(times_written, list(graph.nodes)[-1].all_input_nodes)
    return not all(is_in_an_input(graph, fake) for fake in tensors_of(*written))


def _has_false_view(output: OutputGraph, graph: Graph) -> bool:
    """In inference mode a wrapper is given `to`, whose schema says "alias". AOTAutograd would return the input."""
    nodes = list(graph.nodes)
    inputs, results = (
        [fake for fake in tensors_of(*some) if is_users_wrapper(type(fake))]
        for some in ((node for node in nodes if node.op == "placeholder"), nodes[-1].all_input_nodes)
    )
    with torch._C.DisableTorchFunction():
        memory = {fake.untyped_storage()._cdata: storages_of(fake) for fake in inputs} if results else {}
        claimed = ((fake, memory.get(fake.untyped_storage()._cdata)) for fake in results)
        return any(inner is not None and not inner & storages_of(fake) for fake, inner in claimed)


_OBSTACLES: dict[Callable[[OutputGraph, Graph], object], str] = {
    _writes_to_overlapping_inputs: "the graph writes to inputs that share memory",
    may_be_differentiated_twice: "the code goes on to use `create_graph`, and a compiled graph has no double backward",
    has_watched_activation: (
        "a hook, `retain_grad()` or `autograd.grad` may ask for the gradient of a value that the graph has used"
    ),
    _writes_to_an_inference_input: "the graph enters inference mode and writes to an inference tensor from outside",
    _writes_to_data_of_a_leafs_view: "the graph writes through `.data` to a view of a leaf that requires grad",
    _calls_a_hook_with_none: "the graph assigns `data` of a plain tensor that has a hook",
    lambda _, graph: outdates_a_cast(graph): (
        "the graph writes to a weight between or around its uses under autocast, which keeps its first cast"
    ),
    _views_a_leaf_that_is_a_view: "the graph takes a view under `no_grad()` of a leaf that is itself a view",
    _outdates_a_view_in_inference_mode: "the graph writes to a trained tensor in inference mode, and returns a view",
    _gives_operators_both_forms: "custom operators are given both an instance and a plain tensor with its values",
    _returns_a_trained_alias: (
        "the graph writes a value that requires grad to a detached alias of an input, and returns it"
    ),
    lambda _, graph: loses_a_backward(graph): (
        "results share memory through an `autograd.Function` that gives back its argument"
    ),
    _records_a_write_to_viewed_list: "a `_foreach_` function gives a history to a tensor that has views",
    _writes_to_a_list_that_overlaps: "a `_foreach_` function writes to memory that a later item of its lists shares",
    lambda _, graph: _writes_to_lists(graph) and has_overwritten_a_save(graph): (
        "a `_foreach_` function writes to a tensor that the backward pass needs"
    ),
    _resizes_a_storage: "the graph resizes a tensor's storage",
    _loses_a_version: "the code goes on to read `_version`, and the graph writes to a tensor that it has made",
    lambda _, graph: loses_a_requires_grad(graph): "the graph computes with a view that `no_grad()` has made",
    lambda output, graph: returns_a_written_leaf(graph, written_inputs(output)): (
        "the graph writes to a leaf that requires grad, and returns a view of it"
    ),
    _has_false_view: "a result claims the storage of an input, and holds other tensors",
}
