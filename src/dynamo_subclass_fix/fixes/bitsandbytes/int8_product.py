"""bitsandbytes' int8 product and its gradient, each as one operator that calls the library's own code.

The number of outlier columns depends on the data, so it must stay inside the operator.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import bitsandbytes
import torch
from bitsandbytes.autograd import _functions
from torch import Tensor

from dynamo_subclass_fix.opaque_ops import opaque
from dynamo_subclass_fix.opaque_ops.graph_call import EXPORTABLE
from dynamo_subclass_fix.torch_api.comptime import Asked, ask
from dynamo_subclass_fix.torch_api.operators import active_autocasts


def multiply(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, threshold: float, training: bool) -> Tensor:
    dtype = ask(_autocast_dtype, None, (x.device.type, training))
    return _Product.apply(x, codes, scales, bias, threshold, training, x.dtype if dtype is None else dtype)


def _autocast_dtype(asked: Asked, device_type: str, training: bool) -> torch.dtype | None:
    """On some devices, newer releases train with a floating-point product, which obeys autocast."""
    is_float_product = training and device_type in ("cpu", "xpu") and hasattr(_functions, "MatMul8bitFp")
    is_float_product = is_float_product and getattr(_functions, f"ipex_{device_type}", True)  # 0.47 needs IPEX for it.
    return dict(active_autocasts()).get(device_type) if is_float_product else None


class _Product(torch.autograd.Function):
    """`opaque(backward=)` would keep the input and the result, which the gradient does not need."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, codes: Tensor, scales: Tensor, bias: Any, threshold: float, training: bool, dtype: Any
    ) -> Tensor:
        ctx.save_for_backward(codes, scales)
        ctx.input_dtype, ctx.has_bias = x.dtype, bias is not None
        product = _with_outliers if threshold > 0 else _without_outliers
        return product(x, codes, scales, bias, threshold, training, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        codes, scales = ctx.saved_tensors
        grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0, dtype=ctx.input_dtype) if ctx.has_bias else None
        return int8_input_gradient(grad, codes, scales, ctx.input_dtype), None, None, grad_bias, None, None, None


def _state_of(codes: Tensor, scales: Tensor) -> bitsandbytes.MatmulLtState:
    state = bitsandbytes.MatmulLtState()
    state.CB, state.SCB, state.has_fp16_weights = codes, scales, False
    return state


def _like_result(x: Tensor, codes: Tensor, *others: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], codes.shape[0]), dtype=others[-1])


def int8_linear(
    x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, threshold: float, training: bool, dtype: torch.dtype
) -> Tensor:
    state = _state_of(codes, scales)
    state.threshold, state.is_training = threshold, training
    # Under autocast the library's dtype depends on whether there are outliers, and a graph's may not.
    return bitsandbytes.matmul(x, codes, bias=bias, state=state).to(dtype).contiguous()


EXPORTABLE.add(int8_linear)
_with_outliers = opaque(int8_linear, like=_like_result, pure=True)  # Counting them waits for the GPU.
_without_outliers = opaque(int8_linear, like=_like_result, capturable=True, pure=True)


def _like_gradient(grad: Tensor, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], codes.shape[1]), dtype=dtype)


@opaque(like=_like_gradient, capturable=True, pure=True)
def int8_input_gradient(grad: Tensor, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    context = SimpleNamespace(
        is_empty=False,
        needs_input_grad=(True, False, False, False, False),
        tensors=(None, None, None),
        tensor_states=(None, None),
        state=_state_of(codes, scales),
        dtype_A=dtype,
        grad_shape=(*grad.shape[:-1], codes.shape[1]),
    )
    with torch.autocast(grad.device.type, enabled=False):  # Backward is traced under the forward's autocast.
        return _functions.MatMul8bitLt.backward(context, grad)[0]
