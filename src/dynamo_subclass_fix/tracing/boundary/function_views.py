"""An `autograd.Function` may give back a view of its argument, as one that reverses the gradient does.

AOTAutograd takes a result that shares its memory anew from the base, and so passes the function's backward by.
"""

from __future__ import annotations

import collections
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from dynamo_subclass_fix.torch_api.autograd import is_function_node
from dynamo_subclass_fix.torch_api.memory import steps_in_one_memory, written_memory
from dynamo_subclass_fix.torch_api.tensors import memory_of, tensors_of

#: On the node of such a function, or of a checkpoint around one: the memory of the arguments that it gives back.
_GIVES_BACK = "dynamo_subclass_fix: gives back"


def note_views_of_arguments(call: Node, body: Graph) -> None:
    """Not every release shows this in the fakes of the call's results."""
    nodes = list(body.nodes)
    results = tree_leaves(nodes[-1].args[0][0] if is_function_node(call) else nodes[-1].args)
    results = [each for each in results if isinstance(each, Node) and (is_function_node(call) or _calls_before(each))]
    returned = set[int]().union(*map(_true_memory, results))
    parameters = [node for node in nodes if node.op == "placeholder" and tensors_of(node)]
    arguments = [each for each in call.args if isinstance(each, Node) and tensors_of(each)]
    passed = (argument for argument, parameter in zip(arguments, parameters) if memory_of(parameter) & returned)
    if memory := set[int]().union(*map(_true_memory, passed)):
        call.meta[_GIVES_BACK] = memory


def tell_results_from_arguments(call: Node) -> None:
    """Torch 2.4 gives such a result the very fake of the argument, so the two would be taken for one object."""
    given = set(map(id, tensors_of(*call.all_input_nodes)))
    for node in (call, *call.users) if is_function_node(call) else ():
        if isinstance(fake := node.meta.get("example_value"), torch.Tensor) and id(fake) in given:
            node.meta["example_value"] = fake.view_as(fake)


def hides_its_gradient(call: Node, modules: Mapping[str, Any]) -> list[int]:
    """The places of the extra results of a function's forward that are the very tensor of a real result.

    Torch 2.11 returns all that a forward computes, and autograd gives the gradient to the last place that a tensor has.
    """
    forward, backward = (modules[str(each.target)].graph for each in call.all_input_nodes[:2])
    results = tree_leaves(list(forward.nodes)[-1].args[0][0])
    fakes = [id(each.meta.get("example_value")) if isinstance(each, Node) else None for each in results]
    is_extra = (node.name.startswith("unused") for node in backward.nodes)
    return [at for at, extra in zip(range(len(fakes)), is_extra) if extra and fakes[at] in fakes[:at]]


def detach_results(body: GraphModule, places: list[int]) -> None:
    ending = list(body.graph.nodes)[-1]
    results, saved = list(ending.args[0][0]), ending.args[0][1]
    with body.graph.inserting_before(ending):
        for at in places:
            fake, results[at] = results[at].meta["example_value"], body.graph.call_method("detach", (results[at],))
            results[at].meta["example_value"] = fake.detach()
    ending.args = ((tuple(results), saved),)
    body.recompile()


def _calls_before(result: Node) -> list[Node]:
    """Those through which it is a view."""
    return [step for step in steps_in_one_memory(result) if _GIVES_BACK in step.meta]


def _true_memory(result: Node) -> set[int]:
    return memory_of(result).union(*(call.meta[_GIVES_BACK] for call in _calls_before(result)))


def loses_a_backward(graph: Graph) -> bool:
    nodes = list(graph.nodes)
    if not any(_GIVES_BACK in node.meta for node in nodes):
        return False
    trained = (node for node in nodes[-1].all_input_nodes if any(fake.requires_grad for fake in tensors_of(node)))
    results = {node: _true_memory(node) for node in trained}
    sharers = collections.Counter(storage for memory in results.values() for storage in memory)
    given, written = memory_of(*(node for node in nodes if node.op == "placeholder")), written_memory(graph)
    for result, memory in results.items():
        if calls := _calls_before(result):
            # It knows a view of an input that comes straight from a function.
            step = result.all_input_nodes[0] if result.target is operator.getitem else result
            is_known = step is calls[0] and (step is result or not isinstance(step.meta["example_value"], torch.Tensor))
            is_known = is_known and not memory & written  # After a write it would be a view of a copy.
            if (not is_known) if memory & given else any(sharers[each] > 1 for each in memory):
                return True
    return False
