"""Let a `Linear4bit` choose its compute dtype just before it is traced.

Its first call makes that choice and stores it. Traced, the store fails the graph's own guards at the second step,
and inside a checkpointed region it is refused.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import bitsandbytes
import torch
from bitsandbytes.functional import QuantState
from bitsandbytes.nn import Linear4bit
from torch import Tensor

from dynamo_subclass_fix.fixes.bitsandbytes.first_call import TracedCall, before_tracing
from dynamo_subclass_fix.fixes.bitsandbytes.old_releases import MATMUL_STORES_DTYPE
from dynamo_subclass_fix.fixes.bitsandbytes.quant_states import require_known_fields, with_scales
from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.comptime import Asked, ask
from dynamo_subclass_fix.torch_api.frames import is_dynamo_tracing, never_a_root_frame


def install(seams: Seams) -> None:
    seams.require(Linear4bit, "set_compute_type", expects=("self", "x"))
    before_tracing(seams, seams.require(Linear4bit, "forward", expects=("self", "x")), _choose_compute_dtype)
    if MATMUL_STORES_DTYPE:
        require_known_fields(seams)
        seams.wrap(bitsandbytes, "matmul_4bit", _matmul, expects=("A", "B", "quant_state"))


def _choose_compute_dtype(call: TracedCall, layer: Linear4bit, x: Tensor) -> bool:
    if layer.compute_type_is_set:
        return False
    if layer.compute_dtype != x.dtype and call.may_have_read("compute_dtype"):
        return False
    # The choice depends on the dtype, and the wording of a warning on whether there is one row.
    is_one_row = all(isinstance(size, int) and size == 1 for size in x.shape[:-1])
    call.change(layer, functools.partial(_choose, rows=1 if is_one_row else 2, dtype=x.dtype))
    return True


def _choose(layer: Linear4bit, rows: int, dtype: torch.dtype) -> None:
    layer.set_compute_type(torch.empty(rows, layer.in_features, dtype=dtype, device="meta"))
    layer.compute_type_is_set = True


@never_a_root_frame
def _matmul(
    original: Callable[..., Tensor], A: Tensor, B: Tensor, quant_state: QuantState, *args: object, **kwargs: object
) -> Tensor:
    """On a CPU, 0.49 stores the input's dtype in the `QuantState` at every call, which a checkpoint does not allow.

    Where the state has that dtype already, a copy takes the store.
    """
    if is_dynamo_tracing() and A.device.type == "cpu" and _stores_in_vain(quant_state, A.dtype):
        quant_state = with_scales(quant_state, quant_state.absmax)
    return original(A, B, quant_state, *args, **kwargs)


def _stores_in_vain(state: QuantState, dtype: torch.dtype) -> bool:
    # Asked first without a guard, which a store that does change the dtype would fail at the next step.
    has_dtype = ask(_has_dtype, state, (dtype,)) and state.dtype == dtype
    return has_dtype and not getattr(state, "packing_format_for_cpu", False)


def _has_dtype(state: Asked, dtype: torch.dtype) -> bool:
    return getattr(state.value(), "dtype", None) == dtype
