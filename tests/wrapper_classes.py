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
