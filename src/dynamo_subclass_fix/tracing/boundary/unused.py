"""The parts of a graph that no result depends on, which a compiler drops and eager still notices."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, Node

from dynamo_subclass_fix.torch_api.memory import is_writing, written_memory
from dynamo_subclass_fix.torch_api.tensors import storages_of, tensors_of


def nodes_in_use(graph: Graph, passes: Callable[[Node], bool] = lambda _: True) -> set[Node]:
    """Those that lead to a result or an effect, along nodes that pass the test."""
    written = written_memory(graph)
    waiting = [node for node in graph.nodes if _has_effect(node, written)]
    found = set(waiting)
    while waiting:
        fresh = [node for node in waiting.pop().all_input_nodes if node not in found and passes(node)]
        found.update(fresh)
        waiting += fresh
    return found


def _has_effect(node: Node, written: set[int]) -> bool:
    fakes = tensors_of(node)
    return not fakes or is_writing(node) or any(storages_of(fake) & written for fake in fakes)


def inputs_without_a_gradient(graph: Graph) -> list[int]:
    """The places of those that require grad, though none can reach them. Their hooks would be called with None."""
    reached = nodes_in_use(graph, _may_pass_a_gradient)
    inputs = enumerate(node for node in graph.nodes if node.op == "placeholder")
    return [
        place
        for place, node in inputs
        if node not in reached and type(fake := node.meta.get("example_value")) is FakeTensor and fake.requires_grad
    ]


def _may_pass_a_gradient(node: Node) -> bool:
    """Its fake cannot tell, as those of modules and higher-order operators have no true history."""
    is_cut = getattr(node.target, "__name__", node.target) in ("detach", "_get_data_attr")
    return not is_cut and any(fake.is_floating_point() or fake.is_complex() for fake in tensors_of(node))


def with_detached(places: list[int], run: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(_detaching, places, run) if places else run


def _detaching(places: list[int], run: Callable[..., Any], *inputs: Tensor) -> object:
    given = list(inputs)
    for place in places:
        given[place] = Tensor._make_subclass(Tensor, inputs[place])
    return run(*given)
