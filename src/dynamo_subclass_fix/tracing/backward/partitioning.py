"""The compiler may compute a saved value again from an instance, which `.data` may have changed by then."""

from __future__ import annotations

import operator
from collections.abc import Collection

import torch
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node

from dynamo_subclass_fix.torch_api.autograd import forbid_recomputing, is_checkpoint_node
from dynamo_subclass_fix.torch_api.memory import written_memory
from dynamo_subclass_fix.torch_api.tensors import memory_of, storages_of, tensors_of
from dynamo_subclass_fix.tracing.backward.saved import SavedTensors


def save_what_is_computed_from(module: GraphModule, places: Collection[int], saved: SavedTensors) -> None:
    """The places are those of the instances among the graph's inputs."""
    nodes = list(module.graph.nodes)
    waiting = [node for place, node in enumerate(n for n in nodes if n.op == "placeholder") if place in places]
    checkpoints = set[Node]()
    while waiting:
        node = waiting.pop()
        memory = memory_of(node)
        for user in node.users:
            if is_checkpoint_node(user):
                is_of_a_checkpoint = any(map(is_checkpoint_node, node.all_input_nodes))  # The compiler saves these.
                if not is_of_a_checkpoint and user not in checkpoints:
                    waiting += user.users
                    checkpoints.add(user)
            elif memory_of(user) & memory:
                waiting += [user] if user.all_input_nodes[0] is node else []
            elif tensors_of(user) and not isinstance(user.target, HigherOrderOperator):
                forbid_recomputing(user)
    if every_checkpoint := list(filter(is_checkpoint_node, nodes)):
        kept = saved.memory_saved_by(node for node in nodes if not is_checkpoint_node(node))
        kept |= written_memory(module.graph)
        for checkpoint in every_checkpoint:
            fakes = tensors_of(checkpoint, *checkpoint.all_input_nodes)
            for result in (each for each in list(checkpoint.users) if each.target is operator.getitem):
                memory = memory_of(result)
                if memory & kept and sum(bool(storages_of(fake) & memory) for fake in fakes) == 1:
                    _save_result(result)
        module.recompile()


def _save_result(result: Node) -> None:
    """All of a checkpoint is computed again, so a step after it must be saved. Inductor would drop a `clone`."""
    fake, graph = result.meta.get("example_value"), result.graph
    if type(fake) is not FakeTensor or not fake.is_floating_point() or fake.element_size() == 1:
        return
    with torch.no_grad():
        if str(torch.neg(fake).stride()) != str(fake.stride()):  # Comparing symbols would add guards.
            return
    with graph.inserting_before(result.next):
        negated = graph.call_function(torch.neg, (result,))
        same = graph.call_function(torch.neg, (negated,))
    result.replace_all_uses_with(same, lambda user: user is not negated)
    for node in (negated, same):
        node.meta["example_value"] = fake
        forbid_recomputing(node)
