"""The parts of a graph that no result depends on, which a compiler drops and eager still notices."""

from __future__ import annotations

import contextlib
import functools
import operator
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, Node

from dynamo_subclass_fix.torch_api.memory import cuts_history, reshaped_in_place, written_memory
from dynamo_subclass_fix.torch_api.targets import is_writing
from dynamo_subclass_fix.torch_api.tensors import has_history, is_flattenable, storages_of, tensor_property, tensors_of
from dynamo_subclass_fix.tracing.classes import is_torch_code, is_users_wrapper


def nodes_in_use(
    graph: Graph, starts: Callable[[Node], bool] = lambda _: True, passes: Callable[[Node], bool] = lambda _: True
) -> set[Node]:
    """Those that lead to a result or an effect that `starts` accepts, along nodes that `passes` accepts."""
    written = written_memory(graph)
    waiting = [node for node in graph.nodes if _has_effect(node, written) and starts(node)]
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
    inputs = [node for node in graph.nodes if node.op == "placeholder"]
    reached = None if any(map(_hides_history, graph.nodes)) else _reached_by_autograd(graph, inputs)
    reached = nodes_with_a_gradient(graph) if reached is None else reached
    fakes = ((place, node.meta.get("example_value")) for place, node in enumerate(inputs) if node not in reached)
    kinds = ((at, fake) for at, fake in fakes if type(fake) is FakeTensor or is_users_wrapper(type(fake)))
    reshaped = reshaped_in_place(graph)  # An alias would take the change in their stead.
    return [at for at, fake in kinds if fake.requires_grad and id(fake) not in reshaped]


def nodes_with_a_gradient(graph: Graph) -> set[Node]:
    """Those that the gradient of a result may pass."""
    inputs = [node for node in graph.nodes if node.op == "placeholder"]
    written = written_memory(graph)
    candidates = (node for node in inputs if any(storages_of(fake) & written for fake in tensors_of(node)))
    leaves = tensors_of(*(node for node in candidates if _is_a_leaf_on_its_own(node, inputs)))
    trained = {id(fake) for fake in leaves if fake.requires_grad}  # A write gives these no history.

    def starts(node: Node) -> bool:
        return id(node.meta.get("example_value")) not in trained and not cuts_history(node)

    return nodes_in_use(graph, starts, _may_pass_a_gradient)


def _hides_history(node: Node) -> bool:
    """Whether the history of its fakes may be another than that of the real tensors."""
    if isinstance(node.target, types.FunctionType):
        return not is_torch_code(node.target) or node.target.__closure__ is not None
    is_whole = node.op == "call_module" or isinstance(node.target, (torch._ops.HigherOrderOperator, type))
    return is_whole or node.target in (operator.setitem, "backward", "requires_grad_", torch.autograd.grad)


def _reached_by_autograd(graph: Graph, inputs: list[Node]) -> set[Node] | None:
    """None if autograd cannot say, as for some views once their base has changed."""
    memory = written_memory(graph)
    written = {node for node in inputs if any(storages_of(fake) & memory for fake in tensors_of(node))}
    written -= {node for node in written if _is_a_leaf_on_its_own(node, inputs)}
    ends = tensors_of(*written, *list(graph.nodes)[-1].all_input_nodes)
    with contextlib.suppress(RuntimeError):
        waiting = [tensor_property(fake, "grad_fn") for fake in ends]
        steps, leaves = {None}, {id(each) for fake in ends for each in (fake, tensor_property(fake, "_base"))}
        # A view from `no_grad()` passes no gradient, yet its results require one if its base does.
        views = (fake for fake in tensors_of(*graph.nodes) if tensor_property(fake, "grad_fn") is None)
        leaves.update(id(tensor_property(view, "_base")) for view in views if tensor_property(view, "requires_grad"))
        while waiting:
            if (step := waiting.pop()) not in steps:
                steps.add(step)
                leaves.add(id(getattr(step, "variable", step)))
                waiting += [earlier for earlier, _ in step.next_functions]
        steps.remove(None)
        return written | {
            node
            for node in inputs
            if any(id(fake) in leaves or tensor_property(fake, "grad_fn") in steps for fake in tensors_of(node))
        }
    return None


def _is_a_leaf_on_its_own(node: Node, inputs: list[Node]) -> bool:
    """A write to it gives it no history, and needs no base in common with another input."""
    fake = node.meta.get("example_value")
    if type(fake) is not FakeTensor or has_history(fake) or tensor_property(fake, "_base") is not None:
        return False
    return not any(storages_of(fake) & storages_of(other) for other in tensors_of(*inputs) if other is not fake)


def _may_pass_a_gradient(node: Node) -> bool:
    return not cuts_history(node) and any(fake.is_floating_point() or fake.is_complex() for fake in tensors_of(node))


def with_detached(places: list[int], run: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(_detaching, places, run) if places else run


def _detaching(places: list[int], run: Callable[..., Any], *inputs: Tensor) -> object:
    given = list(inputs)
    for place in places:
        tensor = inputs[place]
        given[place] = tensor.detach() if is_flattenable(tensor) else Tensor._make_subclass(Tensor, tensor)
    return run(*given)
