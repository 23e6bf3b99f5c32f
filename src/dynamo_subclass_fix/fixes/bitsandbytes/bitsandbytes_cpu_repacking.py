"""Repack a `Linear4bit`'s weight for CPU inference just before the layer is traced.

On CPUs with AVX512-BF16, the first call in evaluation mode gives the weight another shape, which needs another graph.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from bitsandbytes import functional
from bitsandbytes.nn import Linear4bit
from torch import Tensor

from dynamo_subclass_fix.fixes.bitsandbytes.first_call import TracedCall, before_tracing, replace_data
from dynamo_subclass_fix.fixes.bitsandbytes.old_releases import FAKE_GEMV_TAKES_ROWS
from dynamo_subclass_fix.opaque_ops import opaque
from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.frames import is_dynamo_tracing, never_a_root_frame
from dynamo_subclass_fix.torch_api.refusals import break_graph


def install(seams: Seams) -> None:
    seams.require(functional, "_convert_weight_packed_for_cpu", expects=("qweight", "quant_state"))
    before_tracing(seams, seams.require(Linear4bit, "forward", expects=("self", "x")), _repack)
    seams.wrap(functional, "gemv_4bit", _gemv, expects=("A", "B", "out"))


def _repack(call: TracedCall, layer: Linear4bit, x: Tensor) -> bool:
    if layer.training or x.requires_grad or x.device.type != "cpu":
        return False
    state = getattr(layer.weight, "quant_state", None)
    if state is None or not layer.support_avx512bf16_for_cpu or getattr(state, "packing_format_for_cpu", False):
        return False
    if call.has_read(layer.weight) or call.has_read(state.absmax):
        break_graph(
            Cause.WEIGHT_REPACKING, "a Linear4bit repacks its weight for this CPU after the compiled code has used it"
        )
    call.change(layer, _replace_weight)
    return True


def _replace_weight(layer: Linear4bit) -> None:
    repacked, _ = functional._convert_weight_packed_for_cpu(layer.weight.data, layer.weight.quant_state)
    replace_data(layer, "weight", repacked)


@never_a_root_frame
def _gemv(
    original: Callable[..., Tensor], A: Tensor, B: Tensor, out: object = None, *args: object, **kwargs: object
) -> Tensor:
    state: functional.QuantState = kwargs.get("state")
    if not (is_dynamo_tracing() and out is None and getattr(state, "packing_format_for_cpu", False)):
        return original(A, B, out, *args, **kwargs)
    if FAKE_GEMV_TAKES_ROWS:  # The operator needs only the values, and the graph may have replaced those.
        return original(A, B.detach(), out, *args, **kwargs)
    # The kernel gives no gradient in eager either.
    return repacked_product(A.detach(), B.detach(), state.shape, state.absmax, state.code, state.blocksize)


@opaque(like=lambda x, packed, shape, *rest: x.new_empty((*x.shape[:-1], shape[0])), pure=True)
def repacked_product(
    x: Tensor, packed: Tensor, shape: torch.Size, absmax: Tensor, code: Tensor, blocksize: int
) -> Tensor:
    """bitsandbytes' operator, past a fake kernel that refuses more than one row."""
    return torch.ops.bitsandbytes.gemv_4bit.default(x, packed, shape, absmax, code, blocksize)
