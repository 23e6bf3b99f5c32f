"""Recipes for the plain tensors that a factory is given."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

Shape = tuple[int, ...]
LAYOUTS = ("contiguous", "transposed", "offset", "strided")
DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def smallest_first(shapes: Iterable[Shape]) -> list[Shape]:
    return sorted(set(shapes), key=lambda shape: (math.prod(shape), shape))


def shapes_up_to(elements: int, most_dims: int) -> list[Shape]:
    """Small lengths of every parity, and the powers of two that blocked formats need."""
    lengths = (1, 2, 3, 4, 5, 6, 8, 16, 32, 64, 128, 256)
    every = (shape for dims in range(1, most_dims + 1) for shape in itertools.product(lengths, repeat=dims))
    return smallest_first(shape for shape in every if math.prod(shape) <= elements)


class Sample(NamedTuple):
    shape: Shape
    dtype: torch.dtype = torch.float32
    layout: str = "contiguous"
    seed: int = 0

    def build(self) -> torch.Tensor:
        """A new tensor each time. Samples that differ only in their seeds differ in magnitude too."""
        generator = torch.Generator().manual_seed(self.seed)
        noise = torch.randn(self.shape, generator=generator) * (1 + self.seed % 3)
        if self.dtype == torch.bool:
            values = noise > 0
        elif self.dtype.is_complex:
            values = torch.complex(noise, torch.randn(self.shape, generator=generator)).to(self.dtype)
        elif self.dtype.is_floating_point:
            values = noise.to(self.dtype)
        else:
            values = (noise * 8 if self.dtype.is_signed else noise.abs() * 8).to(self.dtype)
        return self._empty().copy_(values).detach()

    def _empty(self) -> torch.Tensor:
        shape, dtype = self.shape, self.dtype
        if self.layout == "transposed":
            return torch.zeros(shape[::-1], dtype=dtype).permute(tuple(reversed(range(len(shape)))))
        if self.layout == "offset":
            return torch.zeros((2, *shape), dtype=dtype)[1]
        if self.layout == "strided":
            return torch.zeros((*shape, 2), dtype=dtype)[..., 0]
        return torch.zeros(shape, dtype=dtype)

    def another(self) -> Sample:
        return self._replace(seed=self.seed + 1)
