"""Copy a `QuantState` in traced code, where `copy.copy` is not available."""

from __future__ import annotations

import torch
from bitsandbytes.functional import QuantState

from dynamo_subclass_fix.patching.seams import Seams


def require_known_fields(seams: Seams) -> None:
    fields = ("absmax", "shape", "code", "blocksize", "quant_type", "dtype", "offset", "state2")
    seams.require(QuantState, "__init__", expects=("self", *fields))


def with_scales(state: QuantState, absmax: torch.Tensor) -> QuantState:
    copy = QuantState(
        absmax, state.shape, state.code, state.blocksize, state.quant_type, state.dtype, state.offset, state.state2
    )
    copy.ipex = getattr(state, "ipex", False)  # 0.47 marks the weights that Intel's extension has laid out anew.
    return copy
