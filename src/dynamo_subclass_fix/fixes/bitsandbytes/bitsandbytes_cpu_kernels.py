"""Have Inductor generate bitsandbytes' 4-bit CPU kernels instead of calling them.

Before 0.49 they are chains of eager operators that take longer than the matrix product that they feed. Graphs keep
bitsandbytes' operators, so other backends, other devices and any arguments not checked for here use its kernels.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import bitsandbytes
import torch
from torch._inductor.codecache import FxGraphHashDetails
from torch._inductor.graph import GraphLowering
from torch._inductor.ir import TensorBox
from torch.utils._python_dispatch import _disable_current_modes

import dynamo_subclass_fix
from dynamo_subclass_fix.fixes.bitsandbytes.cpu_loops import dequantise, multiply_vector
from dynamo_subclass_fix.fixes.bitsandbytes.old_releases import CAN_PREVENT_FUSION
from dynamo_subclass_fix.patching.seams import Seams

_MEASURED_INSTRUCTION_SETS = ("AVX2", "AVX512")
_BLOCKSIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def install(seams: Seams) -> None:
    generators: dict[object, Callable[..., TensorBox | None]] = {
        seams.require(torch.ops.bitsandbytes, "dequantize_4bit").default: _dequantize_4bit,
        seams.require(torch.ops.bitsandbytes, "gemv_4bit").default: _gemv_4bit,
    }

    def lower(
        original: Callable[..., object], graph: GraphLowering, target: object, args: tuple, kwargs: dict
    ) -> object:
        generate = generators.get(target)
        result = None if generate is None or kwargs else generate(graph.current_node.args, *args)
        return original(graph, target, args, kwargs) if result is None else result

    seams.wrap(GraphLowering, "call_function", lower, expects=("self", "target", "args", "kwargs"))
    seams.wrap(FxGraphHashDetails, "__init__", _extend_cache_key, expects=("self", "gm"))


def _extend_cache_key(original: Callable[..., None], details: Any, graph: Any, *args: object, **kwargs: object) -> None:
    """The generated loops hold the values of the installed bitsandbytes. Other graphs keep their keys."""
    original(details, graph, *args, **kwargs)
    parts = [] if graph is None else [part for part in graph.modules() if isinstance(part, torch.fx.GraphModule)]
    if any("torch.ops.bitsandbytes." in part.code for part in parts):
        details.bitsandbytes_cpu_kernels = dynamo_subclass_fix.__version__, bitsandbytes.__version__


def _dequantize_4bit(
    nodes: tuple, packed: TensorBox, absmax: TensorBox, size: int, kind: str, shape: list[int], dtype: torch.dtype
) -> TensorBox | None:
    if not _fits_loops(nodes[0].meta["val"], nodes[1].meta["val"], size, shape):
        return None
    if dtype != torch.float32 and not CAN_PREVENT_FUSION:
        return None
    code = _exact_code(kind, size, dtype)
    return None if code is None else dequantise(packed, absmax, code, size, shape, dtype)


def _gemv_4bit(
    nodes: tuple, vector: TensorBox, packed: TensorBox, shape: list[int], absmax: TensorBox, code: TensorBox, size: int
) -> TensorBox | None:
    x, weight, scales, table = (nodes[position].meta["val"] for position in (0, 1, 3, 4))
    if not _fits_loops(weight, scales, size, shape) or len(shape) != 2 or shape[1] % size:
        return None
    if x.dtype not in _DTYPES or table.dtype != torch.float32 or x.shape[-1] != shape[1]:
        return None
    return multiply_vector(vector, packed, absmax, code, size, shape)


def _fits_loops(packed: torch.Tensor, absmax: torch.Tensor, blocksize: int, shape: list[int]) -> bool:
    if packed.device.type != "cpu" or torch.backends.cpu.get_cpu_capability() not in _MEASURED_INSTRUCTION_SETS:
        return False
    if not all(isinstance(size, int) for size in (blocksize, *shape, packed.storage_offset())):
        return False
    count = math.prod(shape)
    return (
        (packed.dtype, absmax.dtype, absmax.dim()) == (torch.uint8, torch.float32, 1)
        and blocksize in _BLOCKSIZES
        and count > 0
        and bool(packed.numel() * 2 == count)
        and bool(absmax.numel() * blocksize == count)
        and packed.is_contiguous()
        and packed.storage_offset() % 4 == 0
    )


@functools.cache
def _exact_code(quant_type: str, blocksize: int, dtype: torch.dtype) -> tuple[float, ...] | None:
    """The sixteen values with which our loops equal the installed kernel bit for bit; None if there are none.

    Releases differ in their fp4 values, and in whether they round the values to `dtype` before scaling them.
    """
    with _disable_current_modes(), torch.device("cpu"):
        blocks = 64
        values = torch.arange(blocks * blocksize).remainder(16).reshape(blocks, blocksize)
        packed = (values[:, ::2] * 16 + values[:, 1::2]).to(torch.uint8).reshape(-1, 1)
        scales = torch.linspace(0.01, 3, blocks, dtype=torch.float32)

        def kernel(absmax: torch.Tensor, result: torch.dtype) -> torch.Tensor:
            return torch.ops.bitsandbytes.dequantize_4bit(packed, absmax, blocksize, quant_type, values.shape, result)

        try:
            expected = kernel(scales, dtype)
        except (RuntimeError, ValueError):
            return None  # The kernel stays in the graph, and raises this again for the user.
        for precision in (torch.float32, dtype):
            code = kernel(torch.ones_like(scales), precision)[0, :16].float()
            if torch.equal((code[values] * scales[:, None]).to(dtype), expected):
                return tuple(code.tolist())
    return None
