"""Inputs to which autograd treats a write in a way that neither a fake nor a tensor guard shows."""

from __future__ import annotations

from torch import Tensor
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import Source
from torch.fx import Node

from dynamo_subclass_fix.torch_api.guards import guard_with
from dynamo_subclass_fix.torch_api.sources import is_in_frame
from dynamo_subclass_fix.torch_api.tensors import base_of, has_history, is_view_with_fixed_history, tensor_property
from dynamo_subclass_fix.tracing.boundary.sharing import written_inputs
from dynamo_subclass_fix.tracing.state import state_of


def real_input(output: OutputGraph, node: Node) -> Tensor:
    example = node.meta["grapharg"].example
    return state_of(output).stand_ins.get(id(example), (example, example))[1]


def has_untrained_base(output: OutputGraph, node: Node) -> bool:
    """For an input. It may require grad all the same, as a leaf that is a view."""
    return not tensor_property(base_of(real_input(output, node)), "requires_grad")


def peculiarity_of(tensor: Tensor) -> str | None:
    if is_view_with_fixed_history(tensor):
        return "a view that an `autograd.Function` or `no_grad()` has made"
    if tensor_property(tensor, "_backward_hooks") and base_of(tensor) is not tensor:
        return "a view that has a hook, which autograd then passes by"
    return "a tensor that retains its gradient" if tensor_property(tensor, "retains_grad") else None


def guard_written_views(output: OutputGraph) -> None:
    """Call this when the graph ends. A leaf is left out, since an optimiser writes to many."""
    for node in written_inputs(output):
        source, real = node.meta["grapharg"].source, real_input(output, node)
        if isinstance(real, Tensor) and has_history(real) and is_in_frame(source):
            _guard(source, peculiarity_of(real))


def _guard(source: Source, traced: str | None) -> None:
    guard_with(
        source,
        lambda given: isinstance(given, Tensor) and peculiarity_of(given) == traced,
        lambda place: f"{place} is {traced or 'free to be written'}",
    )
