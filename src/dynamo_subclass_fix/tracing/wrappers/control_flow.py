"""`torch.cond` and `while_loop` have no rule for a wrapper, so the graph hands them its inner tensors instead."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.output_graph import SubgraphTracer
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import Proxy
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from dynamo_subclass_fix.torch_api.frames import is_dispatch_tracing
from dynamo_subclass_fix.torch_api.tensors import inner_names, metadata_of, unflatten_wrapper
from dynamo_subclass_fix.tracing.classes import is_users_wrapper
from dynamo_subclass_fix.tracing.state import existing_state

#: For each operator, the positions of its bodies among its arguments. Its operands follow them.
_BODIES = {"cond": (1, 2), "while_loop": (0, 1)}
_Builder = Callable[[Iterator[Any]], Any]


def _take_apart(value: Any, parts: list[object]) -> _Builder:
    """Add the plain values within `value` to `parts`. The result makes another like it from such values."""
    if isinstance(value, (tuple, list)):
        builders = [_take_apart(item, parts) for item in value]
        return lambda given: tuple([build(given) for build in builders])
    if not is_users_wrapper(type(value)):
        parts.append(value)
        return next
    inner = {name: _take_apart(getattr(value, name), parts) for name in inner_names(value)}
    with torch._C.DisableTorchFunction():
        cls, facts = type(value), (metadata_of(value), Tensor.size(value), Tensor.stride(value))
    return lambda given: unflatten_wrapper(cls, {name: build(given) for name, build in inner.items()}, *facts)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _on_inner_tensors(operator: Any, bodies: Sequence[int]) -> Callable[..., object]:
    # The tracer knows the fake results by weak references. A collection clears those if only garbage holds the results
    # from Python, and they would then be taken for constants.
    kept: list[Tensor] = []

    def on_inner_tensors(*args: Any) -> object:
        groups: list[list[object]] = [[] for _ in args[bodies[-1] + 1 :]]
        builders = [_take_apart(group, parts) for group, parts in zip(args[bodies[-1] + 1 :], groups)]
        results: list[_Builder] = []

        def adapt(body: Callable[..., object]) -> Callable[..., object]:
            def run(*given: object) -> object:
                values, parts = iter(given), list[object]()
                result = body(*(operand for build in builders for operand in build(values)))
                if not isinstance(result, (tuple, list)):  # the condition of a loop
                    return result
                results.append(_take_apart(result, parts))
                return tuple(parts)

            return run

        leading = [adapt(each) if place in bodies else each for place, each in enumerate(args[: bodies[-1] + 1])]
        operands = (list(group) if operator.name() == "cond" else tuple(group) for group in groups)
        with _collector_paused() if is_dispatch_tracing() else contextlib.nullcontext():
            flat = operator(*leading, *operands)
            kept.extend(each.from_functional() for each in tree_leaves(flat) if isinstance(each, FunctionalTensor))
        if not isinstance(flat, (tuple, list)):
            return flat
        return (results[-1] if results else builders[0])(iter(flat))  # A loop may never run its body.

    return on_inner_tensors


def pass_inner_tensors(
    original: Callable[..., Proxy], tracer: SubgraphTracer, kind: str, target: Any, *args: Any, **kwargs: Any
) -> Proxy:
    state = existing_state(tracer.output_graph)
    if state is not None and state.has_wrappers and isinstance(target, torch._ops.HigherOrderOperator):
        operands: list[object] = []
        map_aggregate(args[0] if args else kwargs["args"], operands.append)
        fakes = (each.node.meta.get("example_value") for each in operands if isinstance(each, Proxy))
        wrappers: list[Any] = [fake for fake in fakes if is_users_wrapper(type(fake))]
        # No gradient would flow from the inner tensors to their wrapper.
        if wrappers and target.name() in _BODIES and not any(wrapper.requires_grad for wrapper in wrappers):
            target = _on_inner_tensors(target, _BODIES[target.name()])
    return original(tracer, kind, target, *args, **kwargs)
