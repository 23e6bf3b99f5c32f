"""Inputs that share memory. AOTAutograd does not look for that inside wrappers, and refuses it beside one."""

from __future__ import annotations

from torch import Tensor
from torch._dynamo.output_graph import OutputGraph
from torch._subclasses.fake_tensor import is_fake
from torch.fx import Graph

from dynamo_subclass_fix.torch_api.guards import guard_together
from dynamo_subclass_fix.torch_api.memory import is_any_shared, written_memory
from dynamo_subclass_fix.torch_api.sources import is_in_frame, is_in_module
from dynamo_subclass_fix.torch_api.tensors import leaves_of, storages_of, tensors_of


def writes_to_shared_memory(output: OutputGraph, graph: Graph, by_wrappers: set[int]) -> bool:
    """Call this for a finished graph. It guards on the answer."""
    if not (written := written_memory(graph, by_wrappers)):
        return False
    inputs = []
    for node in graph.nodes:
        argument = node.meta.get("grapharg") if node.op == "placeholder" else None
        is_real = argument is not None and isinstance(argument.example, Tensor) and not is_fake(argument.example)
        if argument is not None and is_real and (fakes := tensors_of(node)):
            inputs.append((argument, [bool(storages_of(leaf) & written) for leaf in leaves_of(fakes[0])]))
    if not any(any(flags) for _, flags in inputs):
        return False
    is_shared = is_any_shared(
        [argument.example for argument, _ in inputs], [flag for _, flags in inputs for flag in flags]
    )
    # A module's weights are many, and do not come to share memory with what is written, such as a cache.
    checked = [
        (each.source, flags) for each, flags in inputs if is_shared or any(flags) or not is_in_module(each.source)
    ]
    checked = [(source, flags) for source, flags in checked if is_in_frame(source)]
    if len(is_written := [flag for _, flags in checked for flag in flags]) > 1:
        sources, text = [source for source, _ in checked], "the inputs overlap as they did"
        guard_together(sources, lambda *given: is_any_shared(given, is_written) == is_shared, text)
    return is_shared
