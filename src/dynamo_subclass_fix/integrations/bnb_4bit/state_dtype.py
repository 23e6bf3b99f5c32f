"""On a CPU, 0.49 stores the input's dtype in the `QuantState` at every call, which a checkpointed region may not do.

Where the state has that dtype already, a copy takes the store.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import bitsandbytes
import torch

from dynamo_subclass_fix.compat.comptime import Subject, ask
from dynamo_subclass_fix.compat.frames import is_dynamo_tracing, never_a_root_frame
from dynamo_subclass_fix.integrations.bnb_4bit.states import require_known_fields, with_scales
from dynamo_subclass_fix.patching.seams import Seams


def install(seams: Seams) -> None:
    require_known_fields(seams)
    seams.wrap(bitsandbytes, "matmul_4bit", _matmul, expects=("A", "B", "quant_state"))


@never_a_root_frame
def _matmul(original: Callable[..., Any], A: torch.Tensor, B: Any, quant_state: Any, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_tracing() and A.device.type == "cpu" and _stores_in_vain(quant_state, A.dtype):
        quant_state = with_scales(quant_state, quant_state.absmax)
    return original(A, B, quant_state, *args, **kwargs)


def _stores_in_vain(state: Any, dtype: torch.dtype) -> bool:
    # Asked first without a guard, which a store that does change the dtype would fail at the next step.
    return (
        ask(_has_dtype, state, (dtype,))
        and state.dtype == dtype
        and not getattr(state, "packing_format_for_cpu", False)
    )


def _has_dtype(state: Subject, dtype: torch.dtype) -> bool:
    return getattr(state.value(), "dtype", None) == dtype
