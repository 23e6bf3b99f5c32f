"""Classes for the tests of TraceableTensor. The stored checkpoint names this module and some of these classes."""

import dataclasses
import enum
from typing import Optional

import torch

from dynamo_subclass_fix import TraceableTensor

aten = torch.ops.aten


class Int8(TraceableTensor):
    """Read-only, with no rules."""

    codes: torch.Tensor
    scale: torch.Tensor
    zero_point: Optional[torch.Tensor] = None
    gain: int = 1

    def dense(self):
        codes = self.codes if self.zero_point is None else self.codes - self.zero_point
        return codes * self.scale * self.gain


def int8(rows=3, columns=4, **fields):
    return Int8(torch.randint(-9, 9, (rows, columns), dtype=torch.int8), torch.rand(rows, 1) + 0.5, **fields)


class Doubled(TraceableTensor):
    """Writable, and keeps its class through some operators."""

    halves: torch.Tensor
    label: str = ""

    def dense(self):
        return self.halves * 2

    def assign(self, values):
        self.halves.copy_(values / 2)


Doubled.apply_to_inner(aten.t, aten.slice, aten.split, aten.neg)


def doubled(*shape):
    return Doubled(torch.randn(shape or (3, 4)))


class Rounding(enum.Enum):
    NEAREST = "nearest"
    DOWN = "down"


@dataclasses.dataclass(frozen=True)
class Recipe:
    bits: int
    rounding: Rounding


class Cooked(TraceableTensor):
    raw: torch.Tensor
    recipe: Recipe
    block: tuple[int, ...] = (1, 2)
    storage_dtype: torch.dtype = torch.int8

    def dense(self):
        return self.raw * self.recipe.bits


class ByRows(TraceableTensor):
    """Writable. Its codes are stored transposed."""

    codes: torch.Tensor
    scale: torch.Tensor

    def dense(self):
        return self.codes.t().contiguous() * self.scale

    def assign(self, values):
        self.codes.copy_((values / self.scale).round().clamp(-127, 127).t())


ByRows.shard_along(0, {"codes": 1, "scale": 0})
ByRows.shard_along(1, {"codes": 0})


def by_rows(weight):
    scale = weight.abs().amax(1, keepdim=True).clamp(min=1e-4) / 100
    return ByRows((weight / scale).round().to(torch.int8).t().contiguous(), scale)


class Nibbles(TraceableTensor):
    """Two codes a byte. Fields of zeros do not stand for zeros."""

    packed: torch.Tensor

    def dense(self):
        return (torch.stack([self.packed >> 4, self.packed & 15], dim=-1).flatten(-2) - 7.5) / 32


Nibbles.shard_along(0, {"packed": 0})
Nibbles.shard_along(1, {"packed": 1}, granularity=2)


def nibbles(weight):
    codes = (weight * 32 + 7.5).round().clamp(0, 15).to(torch.uint8)
    return Nibbles(codes[:, 0::2] << 4 | codes[:, 1::2])


class Blocks(TraceableTensor):
    """Flat, with a scale for every two rows and its shape in the metadata. The scales may be a wrapper."""

    codes: torch.Tensor
    scales: torch.Tensor
    lengths: tuple[int, int]

    def dense(self):
        return (self.codes.view(len(self.scales), -1) * self.scales).view(self.lengths)


Blocks.shard_along(0, {"codes": 0, "scales": 0, "lengths": 0}, granularity=2)


class Shifted(TraceableTensor):
    steps: torch.Tensor
    middle: torch.Tensor

    def dense(self):
        return self.steps.float() + self.middle


Shifted.shard_along(0, {"steps": 0})


def blocks(weight):
    pairs = weight.reshape(len(weight) // 2, -1)
    scales = pairs.abs().amax(1, keepdim=True) / 127
    return Blocks((pairs / scales).round().to(torch.int8).flatten(), scales, tuple(weight.shape))


def nested(weight):
    flat = blocks(weight)
    return flat.replace(scales=Shifted((flat.scales - flat.scales.mean()).bfloat16(), flat.scales.mean()))


FORMATS = {"by_rows": by_rows, "nibbles": nibbles, "blocks": blocks, "nested": nested}
