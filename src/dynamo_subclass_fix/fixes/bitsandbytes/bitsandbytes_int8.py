"""Trace a `Linear8bitLt` without its side effects.

Its forward moves the codes from the weight to the layer's state on the first call, which fails the graph's own guards,
and on every call assigns to the state and to `weight.data`, which a checkpointed region may not do.
"""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable

import torch
from bitsandbytes.nn import Linear8bitLt
from torch._dynamo.variables import UserFunctionVariable

from dynamo_subclass_fix.fixes.bitsandbytes.first_call import TracedCall, before_tracing, replace_data
from dynamo_subclass_fix.fixes.bitsandbytes.int8_product import multiply
from dynamo_subclass_fix.patching.seams import SeamError, Seams
from dynamo_subclass_fix.torch_api.frames import never_a_root_frame

_forward = inspect.unwrap(Linear8bitLt.forward)
#: The library's forward as another function object, which Dynamo does not redirect.
_library_forward = types.FunctionType(_forward.__code__, _forward.__globals__, closure=_forward.__closure__)


def install(seams: Seams) -> None:
    seams.require(Linear8bitLt, "init_8bit_state", expects=("self",))
    if _forward.__module__ != Linear8bitLt.__module__:
        raise SeamError(f"Linear8bitLt.forward has been replaced by {_forward.__module__}.{_forward.__qualname__}")
    seams.wrap(Linear8bitLt, "forward", _call_forward, expects=("self", "x"))
    # Redirecting the function itself keeps others' wrappers, and serves the bound method that accelerate's hooks hold.
    seams.wrap(UserFunctionVariable, "__init__", _redirect, expects=("self", "fn"))
    if "to" in vars(Linear8bitLt):
        seams.wrap(Linear8bitLt, "to", _move, expects=("self",))
    before_tracing(seams, _traced_forward, _settle)


def _redirect(original: Callable[..., None], tracker: object, fn: object, *args: object, **kwargs: object) -> None:
    original(tracker, _traced_forward if fn is _forward else fn, *args, **kwargs)


@never_a_root_frame
def _call_forward(original: Callable[..., torch.Tensor], self: Linear8bitLt, x: torch.Tensor) -> torch.Tensor:
    """Only a function that is called from traced code is redirected, so `forward` must not be the outermost."""
    return original(self, x)


def _traced_forward(self: Linear8bitLt, x: torch.Tensor) -> torch.Tensor:
    if self.state.has_fp16_weights:
        return _library_forward(self, x)
    holder = self.state if self.weight.CB is None else self.weight
    if holder.CB is None:  # Not quantised yet.
        return _library_forward(self, x)
    bias = None if self.bias is None else self.bias.to(x.dtype)
    return multiply(x, holder.CB, holder.SCB, bias, self.state.threshold, self.training)


def _share_codes(layer: Linear8bitLt) -> bool:
    """A move copies the weight and the state's codes apart. Eager's next call frees one of the two."""
    weight, codes = layer.weight, layer.state.CB
    if layer.state.has_fp16_weights or codes is None or weight.CB is not None:
        return False
    if (weight.device, weight.shape, weight.dtype) != (
        codes.device,
        codes.shape,
        codes.dtype,
    ) or weight.data_ptr() == codes.data_ptr():
        return False
    replace_data(layer, "weight", codes)
    return True


def _move(original: Callable[..., Linear8bitLt], self: Linear8bitLt, *args: object, **kwargs: object) -> Linear8bitLt:
    """Code that was compiled before the move may be used again, and would never free the second copy."""
    moved = original(self, *args, **kwargs)
    _share_codes(moved)
    return moved


def _settle(call: TracedCall, layer: Linear8bitLt, x: torch.Tensor) -> bool:
    """Make the lasting changes of a first call on the real layer."""
    if layer.state.has_fp16_weights:
        return False
    weight, bias = layer.weight, layer.bias
    if bias is not None:
        call.guard_bias_dtype()
    is_shared_again = not call.has_read(weight) and _share_codes(layer)
    moves_codes, casts_bias = weight.CB is not None, bias is not None and bias.dtype != x.dtype
    if not (moves_codes or casts_bias):
        return is_shared_again
    if moves_codes and not call.has_read(weight.CB) and not call.has_read(weight.SCB):
        call.change(layer, type(layer).init_8bit_state)
    if casts_bias and not call.has_read(bias):
        call.cast_bias(layer, x.dtype)
    return True
