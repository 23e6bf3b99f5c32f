"""Before 0.46, bitsandbytes calls its kernels through ctypes. While tracing, make each call an opaque operator.

The Python functions are wrapped because their signatures are the same from 0.43 to 0.45, and the C functions' are not.
When an operator runs, nothing is being traced, so its call of the wrapped function reaches the original.
Operands are detached: the kernels give no gradient in eager either, and need nothing of a `Params4bit` but its memory.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Optional

import bitsandbytes
import torch
from bitsandbytes import functional
from bitsandbytes.autograd import _functions
from bitsandbytes.functional import QuantState
from torch import Tensor

from dynamo_subclass_fix.fixes.bitsandbytes.old_releases import KERNELS_TAKE_STREAM
from dynamo_subclass_fix.fixes.bitsandbytes.quant_states import require_known_fields
from dynamo_subclass_fix.opaque_ops import opaque
from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.frames import is_tracing

#: The arguments of `QuantState`, with `state2` as such a tuple too.
Fields = Optional[tuple]


def install(seams: Seams) -> None:
    require_known_fields(seams)
    expected: tuple[str, ...] = ("A", "quant_state", "absmax", "out", "blocksize", "quant_type")
    seams.wrap(functional, "dequantize_4bit", _wrapper_for(_trace_dequantize_4bit), expected)
    expected = ("A", "quant_state", "absmax", "code", "out", "blocksize", "nested")
    seams.wrap(functional, "dequantize_blockwise", _wrapper_for(_trace_dequantize_blockwise), expected)
    expected = ("A", "B", "out", "transposed_A", "transposed_B", "state")
    seams.wrap(functional, "gemv_4bit", _wrapper_for(_trace_gemv_4bit), expected)
    for module in (bitsandbytes, _functions):
        seams.wrap(module, "matmul_4bit", _read_shared_code_first, expects=("A", "B", "quant_state"))


def _read_shared_code_first(
    original: Callable[..., Tensor], A: Tensor, B: Tensor, quant_state: QuantState, *args: object, **kwargs: object
) -> Tensor:
    """All doubly quantised weights share one table.

    Dynamo forgets a tensor that it first met inside an `autograd.Function`. It would take the next layer's table for
    another tensor, and fail its own guard that the two differ.
    """
    if is_tracing() and quant_state is not None and quant_state.nested:
        quant_state.state2.code.dim()
    return original(A, B, quant_state, *args, **kwargs)


def _wrapper_for(traced: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def wrapper(original: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
        return traced(*args, **kwargs) if is_tracing() else original(*args, **kwargs)

    return wrapper


def _fields_of(state: QuantState | None) -> Fields:
    if state is None:
        return None
    nested = _fields_of(state.state2)
    return state.absmax, state.shape, state.code, state.blocksize, state.quant_type, state.dtype, state.offset, nested


def _state_from(fields: Fields) -> QuantState | None:
    return None if fields is None else QuantState(*fields[:-1], _state_from(fields[-1]))


def _trace_dequantize_4bit(
    A: Tensor,
    quant_state: QuantState | None = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int = 64,
    quant_type: str = "fp4",
) -> Tensor:
    assert quant_state is not None or (absmax is not None and out is not None)
    return dequantize_4bit(A.detach(), _fields_of(quant_state), absmax, out, blocksize, quant_type)


def _like_4bit(A: Tensor, fields: tuple, absmax: object, out: Tensor | None, *settings: object) -> Tensor:
    result = torch.empty(fields[1], dtype=fields[5], device=A.device) if out is None else out
    return result.t() if A.shape[0] == 1 else result


@opaque(like=_like_4bit, mutates=("out",), capturable=KERNELS_TAKE_STREAM, pure=True)
def dequantize_4bit(A: Tensor, fields: Fields, absmax: object, out: object, blocksize: int, quant_type: str) -> Tensor:
    return functional.dequantize_4bit(A, _state_from(fields), absmax, out, blocksize, quant_type)


def _trace_dequantize_blockwise(
    A: Tensor,
    quant_state: QuantState | None = None,
    absmax: Tensor | None = None,
    code: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int = 4096,
    nested: bool = False,
) -> Tensor:
    assert quant_state is not None or absmax is not None
    return dequantize_blockwise(A.detach(), _fields_of(quant_state), absmax, code, out, blocksize, nested)


def _like_blockwise(A: Tensor, fields: Fields, absmax: object, code: object, out: Tensor | None, *_: object) -> Tensor:
    dtype = torch.float32 if fields is None else fields[5]
    return torch.empty(A.shape, dtype=dtype, device=A.device) if out is None else out


@opaque(like=_like_blockwise, mutates=("out",), capturable=KERNELS_TAKE_STREAM, pure=True)
def dequantize_blockwise(
    A: Tensor, fields: Fields, absmax: object, code: object, out: object, blocksize: int, nested: bool
) -> Tensor:
    return functional.dequantize_blockwise(A, _state_from(fields), absmax, code, out, blocksize, nested)


def _trace_gemv_4bit(
    A: Tensor,
    B: Tensor,
    out: Tensor | None = None,
    transposed_A: bool = False,
    transposed_B: bool = False,
    state: QuantState | None = None,
) -> Tensor:
    if state is None:
        raise ValueError("gemv_4bit() requires the state from quantize_4bit()")
    return gemv_4bit(A.detach(), B.detach(), out, transposed_A, transposed_B, _fields_of(state))


def _like_gemv(
    A: Tensor, B: Tensor, out: Tensor | None, transposed_A: bool, transposed_B: bool, fields: tuple
) -> Tensor:
    rows = (A.shape[0], A.shape[1]) if A.dim() == 3 else (A.shape[0],)
    return A.new_empty((*rows, fields[1][0])) if out is None else out


@opaque(like=_like_gemv, mutates=("out",), capturable=KERNELS_TAKE_STREAM, pure=True)
def gemv_4bit(A: Tensor, B: Tensor, out: object, transposed_A: bool, transposed_B: bool, fields: Fields) -> Tensor:
    return functional.gemv_4bit(A, B, out, transposed_A, transposed_B, _state_from(fields))
