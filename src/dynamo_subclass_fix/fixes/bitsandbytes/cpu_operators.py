"""The loops of cpu_loops.cpp as two operators. Inductor's own machinery compiles that file, and keeps it on disk."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._inductor.codecache import CppCodeCache
from torch.utils._python_dispatch import _disable_current_modes

from dynamo_subclass_fix.torch_api.operators import define_operator

#: By torch's name for the processor's instruction set.
LANES = {"AVX2": 8, "AVX512": 16}
#: In the order of `Precision`.
PRECISIONS = (torch.float32, torch.bfloat16, torch.float16)
MOST_ROWS = 8
_NESTED_BLOCK = 256


@functools.cache
def _loops() -> Any:
    source = Path(__file__).with_name("cpu_loops.cpp").read_text(encoding="utf-8")
    library = CppCodeCache.load(f"#define LANES {LANES[torch.backends.cpu.get_cpu_capability()]}\n{source}")
    address, number = ctypes.c_void_p, ctypes.c_int64
    weight = [*[address] * 6, *[number] * 3]
    library.dequantise.argtypes, library.dequantise.restype = [*weight, number, address], None
    library.multiply.argtypes, library.multiply.restype = [*weight, *[address] * 3, *[number] * 3], None
    return library


def _dequantise_with(code: Tensor, packed: Tensor, scales: Tensor, blocksize: int, result: Tensor) -> Tensor:
    packed, scales = packed.contiguous(), scales.contiguous()
    addresses = packed.data_ptr(), code.data_ptr(), scales.data_ptr(), None, None, None
    settings = blocksize, PRECISIONS.index(result.dtype), torch.get_num_threads()
    _loops().dequantise(*addresses, *settings, result.numel(), result.data_ptr())
    return result


@functools.cache
def exact_code(kind: str, blocksize: int, dtype: torch.dtype) -> Tensor | None:
    """The sixteen values with which our loops equal the installed kernel bit for bit; None if there are none.

    Releases differ in their fp4 values, and in whether they round the values to `dtype` before scaling them.
    """
    with _disable_current_modes(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        blocks = 64
        values = torch.arange(blocks * blocksize).remainder(16).reshape(blocks, blocksize)
        packed = (values[:, ::2] * 16 + values[:, 1::2]).to(torch.uint8).reshape(-1, 1)
        scales = torch.linspace(0.01, 3, blocks, dtype=torch.float32)

        def kernel(absmax: Tensor, result: torch.dtype) -> Tensor:
            return torch.ops.bitsandbytes.dequantize_4bit(packed, absmax, blocksize, kind, values.shape, result)

        try:
            expected = kernel(scales, dtype)
        except (RuntimeError, ValueError):
            return None  # The kernel stays in the graph, and raises this again for the user.
        for precision in (torch.float32, dtype):
            code = kernel(torch.ones_like(scales), precision)[0, :16].float().clone()
            if torch.equal(_dequantise_with(code, packed, scales, blocksize, torch.empty_like(expected)), expected):
                return code
    return None


@functools.cache
def lets_blocks_span_rows(kind: str, blocksize: int, dtype: torch.dtype) -> bool:
    """With AVX-512, some releases start a new block in each row. Eager's results then differ from our loops'."""
    with _disable_current_modes(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        packed, scales = torch.full((3 * blocksize, 1), 255, dtype=torch.uint8), torch.arange(1, 7, dtype=torch.float32)
        aligned, spanning = (
            torch.ops.bitsandbytes.dequantize_4bit(packed, scales, blocksize, kind, shape, dtype).flatten()
            for shape in ((6, blocksize), (4, blocksize * 3 // 2))
        )
    return torch.equal(aligned, spanning)


def _code(kind: str, blocksize: int, dtype: torch.dtype) -> Tensor:
    code = exact_code(kind, blocksize, dtype)
    assert code is not None, "a graph is cached for one release of bitsandbytes, and was made only if there is one"
    return code


def _dequantise(
    packed: Tensor, scales: Tensor, blocksize: int, kind: str, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    return _dequantise_with(
        _code(kind, blocksize, dtype), packed, scales, blocksize, packed.new_empty(shape, dtype=dtype)
    )


def _multiply(
    x: Tensor,
    packed: Tensor,
    shape: Sequence[int],
    scales: Tensor,
    blocksize: int,
    kind: str,
    bias: Tensor | None,
    nested: Sequence[Tensor],
    code: Tensor | None,
) -> Tensor:
    """`nested` is empty, or has the 8-bit scales of double quantisation, their code and their offset.

    `gemv_4bit` is not told the kind, and finds it from the sign of a value in `code`.
    """
    kind = "fp4" if code is not None and code.tolist()[1] > 0 else kind
    outputs, columns = shape
    rows = x.numel() // columns
    if not 0 < rows <= MOST_ROWS:  # A graph for dynamic sizes may be given any number.
        if nested:
            scales = torch.ops.bitsandbytes.dequantize_blockwise(
                nested[0], scales, nested[1], _NESTED_BLOCK, scales.dtype
            )
            scales = scales + nested[2]
        return torch.nn.functional.linear(x, _dequantise(packed, scales, blocksize, kind, shape, x.dtype), bias)
    # The list keeps each copy alive until the loop has run.
    held = [each.contiguous() for each in (packed, _code(kind, blocksize, x.dtype), scales, *nested)]
    addresses = [*map(Tensor.data_ptr, held), None, None, None][:6]
    values, offsets = x.float().contiguous(), None if bias is None else bias.float().contiguous()
    result = values.new_empty((*x.shape[:-1], outputs))
    settings = blocksize, PRECISIONS.index(x.dtype), torch.get_num_threads()
    operands = values.data_ptr(), None if offsets is None else offsets.data_ptr(), result.data_ptr()
    _loops().multiply(*addresses, *settings, *operands, rows, outputs, columns)
    return result.to(x.dtype)


dequantise = define_operator(
    "dequantise_4bit",
    "(Tensor packed, Tensor scales, int blocksize, str kind, int[] shape, ScalarType dtype) -> Tensor",
    _dequantise,
    lambda packed, scales, blocksize, kind, shape, dtype: packed.new_empty(shape, dtype=dtype),
)
multiply = define_operator(
    "multiply_4bit",
    "(Tensor x, Tensor packed, int[] shape, Tensor scales, int blocksize, str kind, Tensor? bias, Tensor[] nested, "
    "Tensor? code) -> Tensor",
    _multiply,
    lambda x, packed, shape, *_: x.new_empty((*x.shape[:-1], shape[0])),
)
