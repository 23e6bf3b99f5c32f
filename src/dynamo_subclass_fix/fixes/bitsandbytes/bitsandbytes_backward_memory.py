"""Dequantise again in the backward pass, as eager does.

`MatMul4Bit` dequantises its weight once in each pass. The partitioner merges the two calls and keeps the result, up to
eight times the packed weight, from one pass to the other. Here the second call gets scales that appear to depend on
the incoming gradient, so it can be neither merged nor moved earlier.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from bitsandbytes.autograd._functions import MatMul4Bit

from dynamo_subclass_fix.fixes.bitsandbytes.quant_states import require_known_fields, with_scales
from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.operators import LIBRARY

LIBRARY.define("copy_after(Tensor value, Tensor awaited) -> Tensor")
LIBRARY.impl("copy_after", lambda value, awaited: value.clone(), "CompositeExplicitAutograd")
LIBRARY.impl("copy_after", torch.library.fallthrough_kernel, "Autograd")


def install(seams: Seams) -> None:
    require_known_fields(seams)
    seams.wrap(MatMul4Bit, "backward", _backward, expects=("ctx", "grad_output"))


class _DelayedContext:
    """What `MatMul4Bit.backward` reads from its context, to which traced code may not write."""

    def __init__(self, ctx: Any, gradient: torch.Tensor) -> None:
        self.is_empty = ctx.is_empty
        self.needs_input_grad = ctx.needs_input_grad
        self.tensors = ctx.tensors
        self.dtype_bias = ctx.dtype_bias
        absmax = torch.ops.dynamo_subclass_fix.copy_after.default(ctx.state.absmax, gradient)
        self.state = with_scales(ctx.state, absmax)


def _backward(original: Callable[..., object], ctx: Any, grad_output: torch.Tensor) -> object:
    if torch.compiler.is_compiling() and not ctx.is_empty:
        return original(_DelayedContext(ctx, grad_output), grad_output)
    return original(ctx, grad_output)
