"""The compiler may compute a saved value again from an instance, which `.data` may have changed by then."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection

import torch
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from dynamo_subclass_fix.torch_api.autograd import forbid_recomputing, is_checkpoint_node, is_function_node
from dynamo_subclass_fix.torch_api.copies import copied_by
from dynamo_subclass_fix.torch_api.memory import written_memory
from dynamo_subclass_fix.torch_api.targets import bare_name, targets_of
from dynamo_subclass_fix.torch_api.tensors import memory_of, storages_of, tensors_of
from dynamo_subclass_fix.tracing.backward.saved import SavedTensors
from dynamo_subclass_fix.tracing.boundary.aliases import is_custom_operator

_PRODUCTS = ("linear", "matmul", "mm", "addmm", "bmm")
_NEGATIONS: dict[torch.dtype, Callable[[torch.Tensor], torch.Tensor]] = {
    **dict.fromkeys((torch.half, torch.bfloat16, torch.float, torch.double, torch.cfloat, torch.cdouble), torch.neg),
    **dict.fromkeys((torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64), torch.bitwise_not),
}


def save_what_is_computed_from(module: GraphModule, places: Collection[int], saved: SavedTensors) -> None:
    """The places are those of the instances among the graph's inputs, and of their attributes."""
    nodes = list(module.graph.nodes)
    waiting = [node for place, node in enumerate(n for n in nodes if n.op == "placeholder") if place in places]
    passed = set[Node]()
    while waiting:
        node = waiting.pop()
        memory = memory_of(node)
        for user in node.users:
            # Forbidding it for a whole function would also save what its backward takes care to compute again.
            if is_checkpoint_node(user) or (is_function_node(user) and _may_be_computed_again(user, memory)):
                is_saved_anyway = is_checkpoint_node(user) and _is_passed_whole(node)
                if not is_saved_anyway and user not in passed:
                    waiting += _results_of(user)
                    passed.add(user)
            elif memory_of(user) & memory:
                waiting += [user] if user.all_input_nodes[0] is node else []
            elif tensors_of(user) and not isinstance(user.target, HigherOrderOperator):
                forbid_recomputing(user)
    if calls := [node for node in nodes if is_checkpoint_node(node) or node in passed]:
        checkpoints = list(filter(is_checkpoint_node, calls))
        kept = saved.memory_saved_by(node for node in nodes if not is_checkpoint_node(node))
        kept |= written_memory(module.graph)
        given = (each for call in checkpoints for each in call.all_input_nodes)
        kept |= memory_of(*(each for each in given if not _is_passed_whole(each)))
        for call in calls:
            fakes = tensors_of(call, *call.all_input_nodes)
            for result in _results_of(call):
                memory = memory_of(result)
                if memory & kept and sum(bool(storages_of(fake) & memory) for fake in fakes) == 1:
                    _save_result(result)
    module.recompile()


def save_copies_of_inputs(module: GraphModule, saved: SavedTensors) -> None:
    """Inductor would drop such a step as `queue.clone()`, and save the input, which the program may then change."""
    nodes = list(module.graph.nodes)
    given, kept = memory_of(*(node for node in nodes if node.op == "placeholder")), saved.memory_saved_by(nodes)
    for node in nodes:
        operand = copied_by(node)
        if operand is None or not memory_of(operand) & given:
            continue
        given |= (memory := memory_of(node, *targets_of(node)) - given)
        if memory & kept:
            with module.graph.inserting_before(node):
                node.replace_input_with(operand, _saved_twin(operand))
    module.recompile()


def _body_of(call: Node) -> Graph:
    return getattr(call.graph.owning_module, str(call.all_input_nodes[0].target)).graph


def _may_be_computed_again(function: Node, memory: set[int]) -> bool:
    """Whether a result depends on this memory by a way without a product or a custom operator, which never are."""
    reached, nodes = set[Node](), list(_body_of(function).nodes)
    for node in nodes:
        is_start = node.op == "placeholder" and memory_of(node) & memory
        is_costly = bare_name(node) in _PRODUCTS or is_custom_operator(node.target)
        if is_start or (not is_costly and not reached.isdisjoint(node.all_input_nodes) and tensors_of(node)):
            reached.add(node)
    results, _saved = nodes[-1].args[0]
    return not reached.isdisjoint(tree_leaves(results))


def _is_passed_whole(argument: Node) -> bool:
    """The compiler saves what goes straight from one checkpoint to the next, unless it is a view."""
    if argument.target is not operator.getitem or not is_checkpoint_node(call := argument.all_input_nodes[0]):
        return False
    result = list(_body_of(call).nodes)[-1].args[0][argument.args[1]]
    return not any(fake._is_view() for fake in tensors_of(result))


def _results_of(call: Node) -> list[Node]:
    if isinstance(call.meta.get("example_value"), torch.Tensor):
        return [call]
    return [each for each in call.users if each.target is operator.getitem]


def _save_result(result: Node) -> None:
    """Such a call may be computed again, so a step after it must be saved."""
    users = list(result.users)
    with result.graph.inserting_before(result.next):
        twin = _saved_twin(result)
    for user in users:
        user.replace_input_with(result, twin)


def _saved_twin(node: Node) -> Node:
    """A new node with the same values, which the compiler can neither drop, as it would a `clone`, nor put off."""
    fake = node.meta.get("example_value")
    if type(fake) is not FakeTensor or (negate := _NEGATIONS.get(fake.dtype)) is None:
        return node
    with torch.no_grad():
        if str(negate(fake).stride()) != str(fake.stride()):  # Comparing symbols would add guards.
            return node
    for _ in range(2):
        node = node.graph.call_function(negate, (node,))
        node.meta["example_value"] = fake
        forbid_recomputing(node)
    return node
