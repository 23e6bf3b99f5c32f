"""Showing a write that no version counts: one through `.data`, or by a wrapper's own code."""

from __future__ import annotations

import torch
from torch import Tensor

from dynamo_subclass_fix.torch_api.tensors import bytes_of

#: The words are added up in this many columns. It is a prime, so that rows which swap places change columns.
_COLUMNS = 251
#: Up to this many words, a copy is cheaper than a sum.
_MOST_COPIED = 4096


class Checksum:
    """Of a tensor's present values. It does not hold the tensor. Use it with `__torch_function__` turned off."""

    def __init__(self, tensor: Tensor) -> None:
        summed, rest = _split(tensor)
        self._sums = None if summed is None else summed.sum(0)
        self._rest = rest.clone()

    def matches(self, tensor: Tensor) -> bool:
        summed, rest = _split(tensor)
        if summed is None or self._sums is None:
            return summed is self._sums and _is_equal(self._rest, rest)
        return _is_equal(self._sums, summed.sum(0)) and _is_equal(self._rest, rest)


def _is_equal(before: Tensor, now: Tensor) -> bool:
    return torch.equal(before, now if now.device == before.device else now.to(before.device))


def _split(tensor: Tensor) -> tuple[Tensor | None, Tensor]:
    """The words that are added up, if any are, and those that are compared one by one."""
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_quantized or not tensor.numel():
        return None, torch.zeros(())
    words = _words_of(tensor)
    if (count := words.numel()) <= _MOST_COPIED:
        return None, words
    rows, rest = divmod(count, _COLUMNS)
    end = words.storage_offset() + count - rest
    return words.as_strided((rows, _COLUMNS), (_COLUMNS, 1)), words.as_strided((rest,), (1,), end)


def _words_of(tensor: Tensor) -> Tensor:
    size, count = tensor.element_size(), tensor.numel()
    is_packed = tensor.is_contiguous() or (tensor.dim() == 2 and tensor.stride() == (1, tensor.size(0)))
    values = tensor.detach() if tensor.requires_grad else tensor
    is_as_stored = is_packed and not (tensor.is_conj() or tensor.is_neg())
    flat = values.as_strided((count,), (1,)) if is_as_stored else bytes_of(values)
    ends = count * size | int(flat.storage_offset()) * flat.element_size()
    # Words of eight bytes need no conversion, and so are far faster. The sign bits of doubles would overflow in them.
    return flat.view(torch.int64 if size < 8 and not ends % 8 else torch.uint8 if ends % 4 else torch.int32)
