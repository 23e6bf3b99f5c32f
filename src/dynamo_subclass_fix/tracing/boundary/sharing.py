"""Inputs that share their memory or their `__dict__`, so that a write to one shows in another."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import Source
from torch.fx import Graph, Node

from dynamo_subclass_fix.torch_api.compilation import Note, is_fullgraph
from dynamo_subclass_fix.torch_api.guards import guard_together
from dynamo_subclass_fix.torch_api.introspection import DYNAMO_MARKS
from dynamo_subclass_fix.torch_api.memory import is_any_shared, is_in_an_input, storage_address, written_memory
from dynamo_subclass_fix.torch_api.sources import is_in_frame, is_in_module
from dynamo_subclass_fix.torch_api.tensors import base_of, storages_of, tensor_property, tensors_of, times_written
from dynamo_subclass_fix.tracing.state import state_of
from dynamo_subclass_fix.tracing.trackers import Instance


def _pattern(keys: Sequence[Hashable]) -> list[int]:
    """For each key, the position of the first that equals it."""
    firsts: dict[Hashable, int] = {}
    return [firsts.setdefault(key, position) for position, key in enumerate(keys)]


def _overlaps(*tensors: Tensor) -> list[tuple[int, int]]:
    """For each tensor, the first one in the same storage, and how far from that it starts."""
    with torch._C.DisableTorchFunction():
        firsts = _pattern([Tensor.untyped_storage(tensor)._cdata for tensor in tensors])
        addresses = list(map(Tensor.data_ptr, tensors))
    return [(first, address - addresses[first]) for first, address in zip(firsts, addresses)]


def written_inputs(output: OutputGraph) -> set[Node]:
    """Those that the graph writes to by any route. A write through `.data` shows only on the tensor that it gave."""
    nodes = list(output.root_tracer.graph.nodes)
    memory = written_memory(output.root_tracer.graph, state_of(output).written_by_wrappers)
    replaced = {node.args[0] for node in nodes if node.target is Tensor.set_}  # as Dynamo assigns a plain `.data`
    inputs = (node for node in nodes if node.op == "placeholder" and (memory or replaced))
    return {node for node in inputs if node in replaced or any(storages_of(f) & memory for f in tensors_of(node))}


def _sharing_written_memory(output: OutputGraph, inputs: Sequence[object]) -> list[dict[int, Tensor]]:
    """By their places, each group of inputs that lie in one storage, to which the graph writes."""
    written, groups = written_inputs(output), defaultdict[Hashable, dict[int, Tensor]](dict)
    nodes = (node for node in output.root_tracer.graph.nodes if node.op == "placeholder")
    for place, (node, value) in enumerate(zip(nodes, inputs)):
        if node in written and isinstance(value, Tensor):
            groups[frozenset(storages_of(value))][place] = value
    return [group for group in groups.values() if len(group) > 1]


def _without_a_common_base(output: OutputGraph, inputs: Sequence[object]) -> list[dict[int, Tensor]]:
    with torch._C.DisableTorchFunction():
        return [
            group
            for group in _sharing_written_memory(output, inputs)
            if len({id(value._base if value._is_view() else value) for value in group.values()}) > 1
        ]


def _can_be_detached(group: dict[int, Tensor]) -> bool:
    with torch._C.DisableTorchFunction():
        return not any(value._is_view() or value.requires_grad for value in group.values())


def overlapping_to_detach(output: OutputGraph, inputs: Sequence[object]) -> set[int]:
    """The places of inputs that share written memory, though none is a view. AOTAutograd rejects views of these."""
    return {place for group in _without_a_common_base(output, inputs) if _can_be_detached(group) for place in group}


def overlap_beyond_the_compiler(output: OutputGraph, inputs: Sequence[object]) -> bool:
    """Whether the graph writes to an instance that overlaps another input. AOTAutograd merges those, often wrongly."""
    stand_ins = state_of(output).stand_ins
    reals = [stand_ins[id(value)][1] if id(value) in stand_ins else value for value in inputs]
    groups = _sharing_written_memory(output, reals)
    ours = [[*group.values()] for group in groups if any(id(inputs[place]) in stand_ins for place in group)]
    if ours and is_fullgraph(output.root_tx) and not _returns_a_view_of_an_input(output.root_tracer.graph):
        ours = [group for group in ours if not _is_easy_to_merge(group)]
    return any(is_any_shared(group, [True] * len(group)) for group in ours)


def _returns_a_view_of_an_input(graph: Graph) -> bool:
    return any(is_in_an_input(graph, fake) for fake in tensors_of(*list(graph.nodes)[-1].all_input_nodes))


def _is_easy_to_merge(group: list[Tensor]) -> bool:
    with torch._C.DisableTorchFunction():
        are_simple = all(Tensor.is_contiguous(each) and not tensor_property(each, "requires_grad") for each in group)
        return are_simple and (len({id(base_of(each)) for each in group}) == 1 or not any(map(Tensor._is_view, group)))


def guard_overlap(output: OutputGraph) -> None:
    """Dynamo tells inputs apart by identity. A graph that writes to one is right for one way of overlapping only."""
    stand_ins, sources, tensors = state_of(output).stand_ins, [], []
    inputs = [(node, node.meta["grapharg"]) for node in output.root_tracer.graph.nodes if _is_used_tensor(node)]
    written = written_inputs(output) | {node for node, _ in inputs if times_written(node) is None}
    if not written:
        return
    instances = {node for node, argument in inputs if id(argument.example) in stand_ins}
    for node, argument in inputs:
        # A module's weights are many, so a cheaper guard keeps them apart from a written argument, such as a cache.
        is_weight = is_in_module(argument.source)
        if node in written or written & instances or (node in instances and not is_weight):
            sources.append((argument.source, node in instances))
            tensors.append(argument.example)
    _guard_written_arguments_apart(inputs, written, instances)
    if len(tensors) > 1 and any(is_instance for _, is_instance in sources):
        traced = _overlaps(*tensors)
        places = [source for source, _ in sources]
        guard_together(places, lambda *given: _overlaps(*given) == traced, "the inputs overlap as they did")


def _guard_written_arguments_apart(inputs: list[tuple[Node, Any]], written: set[Node], instances: set[Node]) -> None:
    """Only whether they overlap another input, since slices of one cache lie elsewhere at each call."""
    arguments = {node for node, argument in inputs if not is_in_module(argument.source)}
    given = [(node, argument) for node, argument in inputs if node in arguments or node in instances]
    flags = [node in written and node in arguments for node, _ in given]

    def are_apart(*tensors: Tensor) -> bool:
        with torch._C.DisableTorchFunction():
            storages = list(map(storage_address, tensors))
        targets = set(itertools.compress(storages, flags))
        return sum(map(targets.__contains__, storages)) == len(targets) or not is_any_shared(tensors, flags)

    if len(given) > 1 and any(flags) and are_apart(*(argument.example for _, argument in given)):
        guard_together([argument.source for _, argument in given], are_apart, "no written argument overlaps an input")


def _is_used_tensor(node: Node) -> bool:
    argument = node.meta.get("grapharg") if node.op == "placeholder" and node.users else None
    if argument is None or argument.pass_arg_as_tensor or type(argument.example) not in (Tensor, torch.nn.Parameter):
        return False
    return torch._C._has_storage(argument.example) and is_in_frame(argument.source)


def _dictionaries(*instances: object) -> list[int]:
    return _pattern([id(object.__getattribute__(instance, "__dict__")) for instance in instances])


_SHARERS: Note[Counter[int]] = Note("sharers", Counter)


def shares_its_dictionary(output: OutputGraph, instance: Instance) -> bool:
    """Ask this when the graph ends. The first question also guards on which of the inputs share one."""
    if not (sharers := _SHARERS.of(output)):
        inputs = [(each.source, each.real) for each in state_of(output).inputs.values()]
        inputs += _plain_candidates(output, {id(object.__getattribute__(real, "__dict__")) for _, real in inputs})
        sharers.update(id(object.__getattribute__(real, "__dict__")) for _, real in inputs)
        if len(inputs) > 1:
            traced = _dictionaries(*(real for _, real in inputs))
            sources = [source for source, _ in inputs]
            guard_together(sources, lambda *given: _dictionaries(*given) == traced, "the same inputs share a __dict__")
    return sharers[id(object.__getattribute__(instance.real, "__dict__"))] > 1


def _plain_candidates(output: OutputGraph, dictionaries: set[int]) -> list[tuple[Source, Tensor]]:
    """The plain inputs that share one of these, or whose attributes the graph may have read. Most have none."""
    arguments = (node.meta.get("grapharg") for node in output.root_tracer.graph.nodes if node.op == "placeholder")
    stand_ins, found = state_of(output).stand_ins, []
    for argument in filter(None, arguments):
        tensor = argument.example
        is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and id(tensor) not in stand_ins
        if is_plain and not argument.pass_arg_as_tensor and is_in_frame(argument.source):
            has_attributes = any(not name.startswith(DYNAMO_MARKS) for name in vars(tensor))
            found += [(argument.source, tensor)] if has_attributes or id(vars(tensor)) in dictionaries else []
    return found
