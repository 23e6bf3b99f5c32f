"""The compiler may compute a saved value again from an input, which the program may have changed by then."""

from __future__ import annotations

import operator
from collections.abc import Collection

import torch
from torch._ops import HigherOrderOperator
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from dynamo_subclass_fix.torch_api.autograd import body_of, forbid_recomputing, is_checkpoint_node, is_function_node
from dynamo_subclass_fix.torch_api.copies import copied_by
from dynamo_subclass_fix.torch_api.memory import written_memory
from dynamo_subclass_fix.torch_api.targets import is_product, targets_of
from dynamo_subclass_fix.torch_api.tensors import has_history, memory_of, storages_of, tensors_of
from dynamo_subclass_fix.tracing.backward.saved import SavedTensors
from dynamo_subclass_fix.tracing.backward.twins import opaque_twin, saved_twin
from dynamo_subclass_fix.tracing.boundary.aliases import is_custom_operator


def save_as_eager_does(module: GraphModule, places: Collection[int], saved: SavedTensors) -> None:
    """The places are those of the instances among the graph's inputs, and of their attributes."""
    inputs = [node for node in module.graph.nodes if node.op == "placeholder"]
    kept = saved.memory_saved_by(module.graph.nodes)
    # Programs change weights and buffers between the passes. An activation is left out, as that would cost memory.
    unkept = (node for node in inputs if memory_of(node) - kept and not any(map(has_history, tensors_of(node))))
    _save_what_is_computed_from(module, list(dict.fromkeys([*(inputs[at] for at in places), *unkept])), saved)
    for function in filter(is_function_node, module.graph.nodes):
        _cut_off_saved_values(body_of(function), memory_of(*inputs))
    _save_copies_of_inputs(module.graph, kept)
    module.recompile()


def _save_what_is_computed_from(module: GraphModule, waiting: list[Node], saved: SavedTensors) -> None:
    nodes, passed = list(module.graph.nodes), set[Node]()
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
                waiting += [user] if copied_by(user) is node and not targets_of(user) else []
    if calls := [node for node in nodes if is_checkpoint_node(node) or node in passed]:
        checkpoints = list(filter(is_checkpoint_node, calls))
        kept = saved.memory_saved_by(node for node in nodes if not is_checkpoint_node(node))
        kept |= written_memory(module.graph)
        given = (each for call in checkpoints for each in call.all_input_nodes)
        # The first checkpoint's backward would read such a result, which the program can write to if it is returned.
        kept |= memory_of(*(each for each in given if not _is_passed_whole(each) or nodes[-1] in each.users))
        for call in calls:
            fakes = tensors_of(call, *call.all_input_nodes)
            for result in _results_of(call):
                memory = memory_of(result)
                if memory & kept and sum(bool(storages_of(fake) & memory) for fake in fakes) == 1:
                    _save_result(result)


def _save_copies_of_inputs(graph: Graph, kept: set[int]) -> None:
    """Inductor would drop such a step as `queue.clone()`, and save the input, which the program may then change."""
    nodes = list(graph.nodes)
    given = memory_of(*(node for node in nodes if node.op == "placeholder"))
    for node in nodes:
        operand = copied_by(node)
        if operand is None or not memory_of(operand) & given:
            continue
        given |= (memory := memory_of(node, *targets_of(node)) - given)
        if memory & kept:
            with graph.inserting_before(node):
                node.replace_input_with(operand, saved_twin(operand))


def _cut_off_saved_values(body: Graph, given: set[int]) -> None:
    """What a function's forward computes from an input, and saves, it now computes from a copy."""
    nodes = list(body.nodes)
    _results, saved = nodes[-1].args[0]
    steps = _cheap_steps_to([each for each in tree_leaves(saved) if isinstance(each, Node)])
    for step in (node for node in nodes if node in steps and not memory_of(node, *targets_of(node)) & given):
        for operand in (each for each in step.all_input_nodes if memory_of(each) & given):
            with body.inserting_before(step):
                step.replace_input_with(operand, opaque_twin(operand))
    if len(body.nodes) > len(nodes):
        body.owning_module.recompile()


def _may_be_computed_again(function: Node, memory: set[int]) -> bool:
    results, _saved = list(body_of(function).nodes)[-1].args[0]
    steps = _cheap_steps_to([each for each in tree_leaves(results) if isinstance(each, Node)])
    return any(node.op == "placeholder" and memory_of(node) & memory for node in steps)


def _cheap_steps_to(waiting: list[Node]) -> set[Node]:
    """The nodes that lead to these without a product or a custom operator, which are never computed again."""
    steps = set[Node]()
    while waiting:
        node = waiting.pop()
        if node not in steps and tensors_of(node) and not (is_product(node) or is_custom_operator(node.target)):
            steps.add(node)
            waiting += node.all_input_nodes
            waiting += [user for user in node.users if node in targets_of(user)]
    return steps


def _is_passed_whole(argument: Node) -> bool:
    """The compiler saves what goes straight from one checkpoint to the next, unless it is a view."""
    if argument.target is not operator.getitem or not is_checkpoint_node(call := argument.all_input_nodes[0]):
        return False
    result = list(body_of(call).nodes)[-1].args[0][argument.args[1]]
    return not any(fake._is_view() for fake in tensors_of(result))


def _results_of(call: Node) -> list[Node]:
    if isinstance(call.meta.get("example_value"), torch.Tensor):
        return [call]
    return [each for each in call.users if each.target is operator.getitem]


def _save_result(result: Node) -> None:
    """Such a call may be computed again, so a step after it must be saved."""
    users = list(result.users)
    with result.graph.inserting_before(result.next):
        twin = saved_twin(result)
    for user in users:
        user.replace_input_with(result, twin)
