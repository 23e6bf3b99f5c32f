"""Let a `Linear4bit` choose its compute dtype just before it is traced.

Its first call makes that choice and stores it. Traced, the store fails the graph's own guards at the second step,
and inside a checkpointed region it is refused.
"""

from __future__ import annotations

import torch
from bitsandbytes.nn import Linear4bit

from dynamo_subclass_fix.compat.frame_entry import TracedCall, before_tracing
from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.patching.usage import record_use

NAME = "bitsandbytes-compute-dtype"


def install(seams: Seams) -> None:
    seams.require(Linear4bit, "set_compute_type", expects=("self", "x"))
    before_tracing(seams, seams.require(Linear4bit, "forward", expects=("self", "x")), _choose_compute_dtype)


def _choose_compute_dtype(call: TracedCall) -> None:
    layer, x = call.module("self"), call.example("x")
    if layer is None or x is None or layer.compute_type_is_set:
        return
    if _is_one_of_many(call, layer, x) and call.allows_side_effects:
        return
    if layer.compute_dtype != x.dtype and call.may_have_read("self", "compute_dtype"):
        return
    # The choice depends on the dtype, and the wording of a warning on whether there is one row.
    is_one_row = all(isinstance(size, int) and size == 1 for size in x.shape[:-1])
    layer.set_compute_type(torch.empty(1 if is_one_row else 2, layer.in_features, dtype=x.dtype, device="meta"))
    layer.compute_type_is_set = True
    record_use(NAME)


def _is_one_of_many(call: TracedCall, layer: Linear4bit, x: torch.Tensor) -> bool:
    """Whether this code was compiled before for a layer just like this one, as when each block is compiled alone.

    Every new block would then fail the guards and be compiled again. One graph that makes the store serves them all.
    """
    place = (call.argument("self").source, layer.in_features, layer.out_features, x.dtype)
    met = call.notes(NAME)
    is_repeat = place in met
    met.add(place)
    return is_repeat and call.serves_other_modules("self")
