"""The inner tensors of a wrapper that is an input.

Dynamo makes a second input of each, which keeps its identity and its gradient. But then a write to it is not seen in
the wrapper, nor the other way round. So where there is a write, the graph reads it from the wrapper.
"""

from __future__ import annotations

from collections.abc import Callable

from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import AttrSource, Source
from torch._dynamo.variables import VariableTracker
from torch.fx import Node

from dynamo_subclass_fix.torch_api.compilation import has_failed, restart
from dynamo_subclass_fix.torch_api.tensors import inner_names, times_written
from dynamo_subclass_fix.torch_api.trackers import Translator, add_call
from dynamo_subclass_fix.tracing.boundary.sharing import written_inputs
from dynamo_subclass_fix.tracing.state import existing_state, state_of
from dynamo_subclass_fix.tracing.trackers import fake_of


def read(tx: Translator, wrapper: VariableTracker, name: str) -> VariableTracker | None:
    """None leaves it to Dynamo."""
    if wrapper.source is None or name not in inner_names(fake_of(wrapper)):
        return None
    state = state_of(tx.output)
    if state.in_wrapper_method or state.in_wrapper_override or has_failed(tx, (wrapper.source, name)):
        return add_call(tx, getattr, wrapper.as_proxy(), name)
    state.inner_inputs[wrapper.source, name] = wrapper.as_proxy().node
    return None


def check_for_writes(
    original: Callable[..., object], output: OutputGraph, tx: Translator, *args: object, **kwargs: object
) -> object:
    state = existing_state(output)
    reads = {} if state is None else state.inner_inputs
    written = written_inputs(output) if reads else set()
    stale = [
        key
        for key, node in reads.items()
        if node.users and (node in written or times_written(node) or _input_of(output, AttrSource(*key)) in written)
    ]
    if stale:
        restart(tx, stale, "a wrapper subclass is written to, and its inner tensor is read")
    return original(output, tx, *args, **kwargs)


def _input_of(output: OutputGraph, source: Source) -> Node | None:
    tracker = output.input_source_to_var.get(source)
    return None if tracker is None else tracker.as_proxy().node
