"""Cast a `Linear4bit`'s bias just before the layer is traced.

Its forward casts the bias for good by assigning to `bias.data`, and no graph can change the dtype of its input.
"""

from __future__ import annotations

import torch
from bitsandbytes.nn import Linear4bit

from dynamo_subclass_fix.fixes.bitsandbytes.first_call import TracedCall, before_tracing
from dynamo_subclass_fix.fixes.bitsandbytes.old_releases import BIAS_FOLLOWS_COMPUTE_DTYPE
from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.refusals import break_graph


def install(seams: Seams) -> None:
    before_tracing(seams, seams.require(Linear4bit, "forward", expects=("self", "x")), _cast_bias)


def _cast_bias(call: TracedCall, layer: Linear4bit, x: torch.Tensor) -> bool:
    if layer.bias is None:
        return False
    call.guard_bias_dtype()
    will_compute_as_input = not layer.compute_type_is_set and x.dtype in (torch.float32, torch.bfloat16)
    dtype = x.dtype if will_compute_as_input or not BIAS_FOLLOWS_COMPUTE_DTYPE else layer.compute_dtype or x.dtype
    if layer.bias.dtype == dtype:
        return False
    if call.has_read(layer.bias):
        break_graph(
            Cause.BIAS_CAST,
            f"a Linear4bit casts its bias from {layer.bias.dtype} to {dtype} after the compiled code has used it",
            f"Convert the bias to {dtype} beforehand, and give the layer inputs of one dtype",
        )
    call.cast_bias(layer, dtype)
    return True
