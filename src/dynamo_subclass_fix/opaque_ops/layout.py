"""Gives real tensors the memory layout that they had while tracing. Backends are free to choose another."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def is_laid_out(tensor: Tensor, strides: Sequence[int]) -> bool:
    """Whether these strides address the same elements as the tensor's own."""
    pairs = zip(tensor.shape, tensor.stride(), strides)
    return tensor.numel() == 0 or all(size == 1 or own == given for size, own, given in pairs)


def with_strides(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """The tensor itself, a view of it, or failing that a copy."""
    if tensor.stride() == tuple(strides):
        return tensor
    return tensor.as_strided(tensor.shape, strides) if is_laid_out(tensor, strides) else copy_of(tensor, strides)


def copy_of(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    return _copy_into(tensor.new_empty_strided(tensor.shape, strides), tensor)


def share_memory(tensors: Sequence[Tensor], starts: Sequence[int], strides: Sequence[Sequence[int]]) -> list[Tensor]:
    """Copies in one buffer, at these distances in bytes from each other, so that a write to one shows in the others."""
    origin = min(starts) // 16 * 16  # 16 is the size of the widest element.
    ends = [
        start + tensor.element_size() * (1 + sum(max(size - 1, 0) * step for size, step in zip(tensor.shape, steps)))
        for tensor, start, steps in zip(tensors, starts, strides)
    ]
    buffer = tensors[0].new_empty(max(ends) - origin, dtype=torch.uint8).untyped_storage()
    return [
        _copy_into(t.new_empty(0).set_(buffer, (start - origin) // t.element_size(), t.shape, steps), t)
        for t, start, steps in zip(tensors, starts, strides)
    ]


def bits_of(tensor: Tensor) -> Tensor:
    """A copy of the contents in which NaN equals NaN."""
    distinct = _without_repeats(tensor, tensor.stride())
    return distinct.new_empty(distinct.shape).copy_(distinct).view(-1).view(torch.uint8)


def _copy_into(target: Tensor, source: Tensor) -> Tensor:
    _without_repeats(target, target.stride()).copy_(_without_repeats(source, target.stride()))
    return target


def _without_repeats(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    return tensor[tuple(slice(1) if step == 0 else slice(None) for step in strides)] if 0 in strides else tensor
