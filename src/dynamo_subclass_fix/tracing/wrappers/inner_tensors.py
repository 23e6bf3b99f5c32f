"""The inner tensors of a wrapper that is an input.

Dynamo makes a second input of each, which keeps its identity and its gradient. But then a write to it is not seen in
the wrapper, nor the other way round. So where there is a write, the graph reads it from the wrapper.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._dynamo.source import AttrSource
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.builder import wrap_fx_proxy

from dynamo_subclass_fix.torch_api.compilation import has_failed, restart
from dynamo_subclass_fix.torch_api.tensors import times_written
from dynamo_subclass_fix.torch_api.trackers import Translator
from dynamo_subclass_fix.tracing.state import existing_state, state_of
from dynamo_subclass_fix.tracing.trackers import fake_of


def read(tx: Translator, wrapper: VariableTracker, name: str) -> VariableTracker | None:
    """None leaves it to Dynamo."""
    if wrapper.source is None or name not in fake_of(wrapper).__tensor_flatten__()[0]:
        return None
    state = state_of(tx.output)
    if state.wrapper_method_depth or state.wrapper_override_depth or has_failed(tx, (wrapper.source, name)):
        return wrap_fx_proxy(tx, tx.output.create_proxy("call_function", getattr, (wrapper.as_proxy(), name), {}))
    state.inner_inputs[wrapper.source, name] = wrapper.as_proxy().node
    return None


def check_for_writes(original: Callable[..., Any], output: Any, tx: Translator, *args: Any, **kwargs: Any) -> Any:
    state = existing_state(output)
    reads = {} if state is None else state.inner_inputs
    stale = [
        key
        for key, node in reads.items()
        if node.users and (times_written(node) or _is_input_written(output, AttrSource(*key)))
    ]
    if stale:
        restart(tx, stale, "a wrapper subclass is written to, and its inner tensor is read")
    return original(output, tx, *args, **kwargs)


def _is_input_written(output: Any, source: Any) -> bool:
    tracker = output.input_source_to_var.get(source)
    return tracker is not None and bool(times_written(tracker.as_proxy().node))
