"""The hypothesis strategies behind the laws, for properties of your own. Each shrinks towards the smallest case."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from hypothesis import strategies as st

from dynamo_subclass_fix.testing.programs import (
    DTYPES,
    LAYOUTS,
    STEPS,
    Program,
    Sample,
    Shape,
    shapes_up_to,
    smallest_first,
)

__all__ = ["dtypes", "programs", "shapes", "tensors"]

DEFAULT_SHAPES = shapes_up_to(2048, most_dims=3)


def shapes(among: Sequence[Shape] = DEFAULT_SHAPES) -> st.SearchStrategy[Shape]:
    """Each number of dimensions is equally likely. By default there are one to three, and up to 2048 elements."""
    ordered = smallest_first(map(tuple, among))
    ranks = sorted({len(shape) for shape in ordered})
    return st.one_of([st.sampled_from([shape for shape in ordered if len(shape) == rank]) for rank in ranks])


def dtypes(among: Sequence[torch.dtype] = DTYPES) -> st.SearchStrategy[torch.dtype]:
    """By default, the four usual floating types."""
    return st.sampled_from(list(among))


def samples(shape: st.SearchStrategy[Shape], dtype: st.SearchStrategy[torch.dtype]) -> st.SearchStrategy[Sample]:
    return st.builds(Sample, shape, dtype, st.sampled_from(LAYOUTS), st.sampled_from(range(4)))


def tensors(
    shape: st.SearchStrategy[Shape] | None = None, dtype: st.SearchStrategy[torch.dtype] | None = None
) -> st.SearchStrategy[torch.Tensor]:
    """Plain tensors that are contiguous, transposed, strided or at an offset in their storage."""
    return samples(shapes() if shape is None else shape, dtypes() if dtype is None else dtype).map(Sample.build)


def programs(max_steps: int = 4) -> st.SearchStrategy[Program]:
    """Chains of arithmetic, views, copies and writes.

    `program.fit(x)` gives the part that `x` supports and its operands; call `part.function()(x, *operands)`.
    """
    return st.lists(st.sampled_from(STEPS), min_size=1, max_size=max_steps).map(lambda steps: Program(tuple(steps)))
