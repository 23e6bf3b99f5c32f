"""Higher-order operators: `checkpoint`, `autograd.Function`, `cond` and the like."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from torch._dynamo.variables import higher_order_ops

from dynamo_subclass_fix.compat.release import RELEASE
from dynamo_subclass_fix.patching.seams import Seams

#: From 2.10 `checkpoint` and `autograd.Function` return the very trackers that their bodies made.
BODIES_KEEP_THEIR_TRACKERS = RELEASE >= (2, 10)
#: The functions that trace one body. Each takes `(tx, f, sub_args, sub_kwargs, description)`.
BODY_TRACERS = ("speculate_subgraph", "speculate_subgraph_with_auto_output_flattening")[
    : 1 + BODIES_KEEP_THEIR_TRACKERS
]


def body_result(tracer_name: str, traced: Any) -> Any:
    return traced[0][0] if tracer_name == "speculate_subgraph" else traced[0]


def without_dispatch(operator: Any, call_function: Callable[..., Any]) -> Callable[..., Any]:
    """From 2.9 Dynamo offers `checkpoint` itself to `__torch_function__`, which eager never does."""
    if RELEASE >= (2, 9) and isinstance(operator, higher_order_ops.CheckpointHigherOrderVariable):
        return type(operator)._call_function
    return call_function


def is_escaped_alias(error: RuntimeError) -> bool:
    """Newer releases allow side effects in a forward, and then crash if its backward uses a view made there."""
    return "created inside a higher-order op subgraph aliases an input or output" in str(error)


def trace_regions_anew(seams: Seams, has_met_a_subclass: Callable[[Any], bool]) -> None:
    """From 2.12 a `nested_compile_region` is reused if its guards hold for other arguments. Torch cannot run ours."""

    def is_reuse_eligible(original: Callable[..., bool], tx: Any, *args: Any, **kwargs: Any) -> bool:
        return not has_met_a_subclass(tx.output) and original(tx, *args, **kwargs)

    if RELEASE >= (2, 12):
        module = importlib.import_module("torch._dynamo.variables.invoke_subgraph")
        seams.wrap(module, "is_reuse_eligible", is_reuse_eligible, ("tx",))
