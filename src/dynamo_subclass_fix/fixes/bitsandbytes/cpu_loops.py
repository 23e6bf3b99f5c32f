"""4-bit dequantisation as loops in Inductor's own representation, shaped so that it vectorises them.

Inductor vectorises neither a table look-up nor a load that spreads one byte over two lanes. So the innermost loop
runs over the sixteen values in two 32-bit words, each lane shifts its own four bits down, and a tree of selections
replaces the table.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.ir import TensorBox
from torch._inductor.virtualized import OpsValue, V, ops

LANES = 16
_VALUES_IN_WORD = 8


def dequantise(
    packed: TensorBox, absmax: TensorBox, code: Sequence[float], blocksize: int, shape: list[int], dtype: torch.dtype
) -> TensorBox:
    """The weight, as `code[value] * absmax[block]` in float32, rounded to `dtype`."""
    load_words, load_scale = _as_words(packed).make_loader(), absmax.make_loader()

    def element(index: Sequence[sympy.Expr]) -> OpsValue:
        block, group, lane = index
        table = [ops.constant(entry, torch.float32) for entry in code]
        value = _decode(load_words, block * (blocksize // LANES) + group, lane, table)
        return ops.to_dtype(ops.mul(value, load_scale([block])), dtype)

    ranges = [math.prod(shape) // blocksize, blocksize // LANES, LANES]
    weight = ir.Pointwise.create(device=packed.get_device(), dtype=dtype, inner_fn=element, ranges=ranges)
    # Inlined into a reader, the loops would take the reader's shape and lose their vectors.
    weight.realize()
    if dtype != torch.float32:
        V.graph.no_fuse_buffer_names.add(weight.get_name())  # A fused reader would get the value before rounding.
    return lowering.view(weight, list(shape))


def multiply_vector(
    vector: TensorBox, packed: TensorBox, absmax: TensorBox, code: TensorBox, blocksize: int, shape: list[int]
) -> TensorBox:
    """`weight @ vector` in one loop that never stores the weight. Each row must be made of whole blocks."""
    rows, columns = shape
    blocks_in_row, groups_in_block = columns // blocksize, blocksize // LANES
    vector.realize()  # Else whatever computes it would run again for every row.
    load_input = lowering.view(vector, [columns]).make_loader()
    load_words, load_scale, load_code = _as_words(packed).make_loader(), absmax.make_loader(), code.make_loader()

    def product(index: Sequence[sympy.Expr]) -> OpsValue:
        row, block_in_row, group, lane = index
        block = row * blocks_in_row + block_in_row
        table = [load_code([sympy.Integer(entry)]) for entry in range(16)]
        weight = ops.mul(_decode(load_words, block * groups_in_block + group, lane, table), load_scale([block]))
        column = block_in_row * blocksize + group * LANES + lane
        return ops.mul(weight, ops.to_dtype(load_input([column]), torch.float32))

    ranges = [rows, blocks_in_row, groups_in_block, LANES]
    products = ir.Pointwise.create(device=packed.get_device(), dtype=torch.float32, inner_fn=product, ranges=ranges)
    result = lowering.to_dtype(lowering.sum_(products, [1, 2, 3]), vector.get_dtype())
    return lowering.view(result, [*vector.get_size()[:-1], rows])


def _as_words(packed: TensorBox) -> TensorBox:
    reinterpret = lowering.fallback_handler(torch.ops.aten.view.dtype, add_to_fallback_set=False)
    return reinterpret(lowering.view(packed, [packed.get_numel()]), torch.int32)


def _decode(
    load_words: Callable[..., OpsValue], group: sympy.Expr, lane: sympy.Expr, table: list[OpsValue]
) -> OpsValue:
    position = ops.index_expr(lane, torch.int32)
    word = ops.where(ops.lt(position, _int(_VALUES_IN_WORD)), load_words([2 * group]), load_words([2 * group + 1]))
    # Words are little-endian, but each byte holds its first value in the high half.
    nibble = ops.bitwise_xor(ops.bitwise_and(position, _int(_VALUES_IN_WORD - 1)), _int(1))
    bits = ops.bitwise_right_shift(word, ops.mul(nibble, _int(4)))
    for bit in (1, 2, 4, 8):
        is_set = ops.ne(ops.bitwise_and(bits, _int(bit)), _int(0))
        table = [ops.where(is_set, odd, even) for even, odd in zip(table[::2], table[1::2])]
    return table[0]


def _int(value: int) -> OpsValue:
    return ops.constant(value, torch.int32)
