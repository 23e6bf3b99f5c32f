"""Let a `Linear4bit` choose its compute dtype just before it is traced.

Its first call makes that choice and stores it. Traced, the store fails the graph's own guards at the second step,
and inside a checkpointed region it is refused.
"""

from __future__ import annotations

import torch
from bitsandbytes.nn import Linear4bit

from dynamo_subclass_fix.compat.bnb_releases import MATMUL_STORES_DTYPE
from dynamo_subclass_fix.compat.frame_entry import TracedCall, before_tracing
from dynamo_subclass_fix.integrations.bnb_4bit import state_dtype
from dynamo_subclass_fix.integrations.bnb_first_call import is_one_of_many
from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.patching.usage import record_use

NAME = "bitsandbytes-compute-dtype"


def install(seams: Seams) -> None:
    seams.require(Linear4bit, "set_compute_type", expects=("self", "x"))
    before_tracing(seams, seams.require(Linear4bit, "forward", expects=("self", "x")), _choose_compute_dtype)
    if MATMUL_STORES_DTYPE:
        state_dtype.install(seams)


def _choose_compute_dtype(call: TracedCall) -> None:
    layer, x = call.module("self"), call.example("x")
    if layer is None or x is None or layer.compute_type_is_set:
        return
    if is_one_of_many(call, NAME, layer, x.dtype) and call.allows_side_effects:
        return
    if layer.compute_dtype != x.dtype and call.may_have_read("self", "compute_dtype"):
        return
    # The choice depends on the dtype, and the wording of a warning on whether there is one row.
    is_one_row = all(isinstance(size, int) and size == 1 for size in x.shape[:-1])
    layer.set_compute_type(torch.empty(1 if is_one_row else 2, layer.in_features, dtype=x.dtype, device="meta"))
    layer.compute_type_is_set = True
    record_use(NAME)
