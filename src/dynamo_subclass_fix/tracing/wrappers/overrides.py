"""A wrapper's `__torch_function__` where it meets an instance. Within the graph it would be given a plain tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.variables import TensorVariable, VariableTracker
from torch.fx import Proxy

from dynamo_subclass_fix.torch_api.dispatch_state import subclass_dispatch_enabled
from dynamo_subclass_fix.torch_api.trackers import Translator, call_pinned, pinned
from dynamo_subclass_fix.tracing.classes import find_in_mro, has_own_torch_function, is_users_wrapper
from dynamo_subclass_fix.tracing.state import existing_state, state_of
from dynamo_subclass_fix.tracing.trackers import override_arguments


def _overrides(cls: type) -> bool:
    is_classmethod = isinstance(find_in_mro(cls, "__torch_function__"), classmethod)
    return is_classmethod and is_users_wrapper(cls) and has_own_torch_function(cls)


def is_wrapper_with_override(tracker: VariableTracker) -> bool:
    return type(tracker) is TensorVariable and _overrides(tracker.python_type())


def inline_override(tx: Translator, wrapper: VariableTracker, *call: Any) -> VariableTracker:
    cls = wrapper.python_type()
    arguments = [pinned(tx, cls), *override_arguments(tx, *call)]
    with state_of(tx.output).in_wrapper_override:
        return call_pinned(tx, find_in_mro(cls, "__torch_function__").__func__, *arguments)


def keep_dispatch_disabled(
    original: Callable[..., Proxy], tracer: SubgraphTracer, kind: str, target: object, *args: Any, **kwargs: Any
) -> Proxy:
    """No graph records that the override turned dispatch off, so a call that it passed on would reach it again."""
    state = existing_state(tracer.output_graph)
    is_passed_on = state is not None and state.in_wrapper_override and kind in ("call_function", "call_method")
    if is_passed_on and not subclass_dispatch_enabled(tracer.output_graph.current_tx):
        proxies: list[object] = []
        torch.fx.node.map_aggregate((args[:2], kwargs.get("args"), kwargs.get("kwargs")), proxies.append)
        if any(_overrides(type(p.node.meta.get("example_value"))) for p in proxies if isinstance(p, Proxy)):
            kind, target = "call_function", _without_dispatch(target)
    return original(tracer, kind, target, *args, **kwargs)


def _without_dispatch(target: Any) -> Callable[..., object]:
    def without_dispatch(*args: object, **kwargs: object) -> object:
        with torch._C.DisableTorchFunctionSubclass():
            return getattr(args[0], target)(*args[1:], **kwargs) if isinstance(target, str) else target(*args, **kwargs)

    return without_dispatch
