"""Cast a `Linear4bit`'s bias just before the layer is traced.

Its forward casts the bias for good by assigning to `bias.data`, and no graph can change the dtype of its input.
"""

from __future__ import annotations

import functools

import bitsandbytes
import torch
from bitsandbytes.nn import Linear4bit

from dynamo_subclass_fix.compat.frame_entry import TracedCall, before_tracing
from dynamo_subclass_fix.compat.trackers import break_graph
from dynamo_subclass_fix.integrations.bnb_first_call import replace_data
from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.patching.usage import record_use
from dynamo_subclass_fix.patching.versions import release_of

NAME = "bitsandbytes-bias-cast"


def install(seams: Seams) -> None:
    release = release_of(bitsandbytes.__version__)
    follows_compute_dtype = release is None or release.release >= (0, 50)
    forward = seams.require(Linear4bit, "forward", expects=("self", "x"))
    before_tracing(seams, forward, functools.partial(_cast_bias, follows_compute_dtype))


def _cast_bias(follows_compute_dtype: bool, call: TracedCall) -> None:
    layer, x = call.module("self"), call.example("x")
    if layer is None or x is None or layer.bias is None:
        return
    call.guard_dtype("self", "bias")
    dtype = _compute_dtype(layer, x.dtype) if follows_compute_dtype else x.dtype
    if layer.bias.dtype == dtype:
        return
    if call.has_read(layer.bias):
        break_graph(
            f"a Linear4bit casts its bias from {layer.bias.dtype} to {dtype} after the compiled code has used it",
            advice=f"Convert the bias to {dtype} beforehand, and give the layer inputs of one dtype",
        )
    replace_data(layer, "bias", layer.bias.data.to(dtype))
    record_use(NAME)


def _compute_dtype(layer: Linear4bit, input_dtype: torch.dtype) -> torch.dtype:
    if not layer.compute_type_is_set and input_dtype in (torch.float32, torch.bfloat16):
        return input_dtype
    return layer.compute_dtype or input_dtype
