"""Inputs that eager's backward pass reads, where the compiled one has only a view or what was computed from them."""

from __future__ import annotations

import weakref
from typing import NoReturn

import torch
from torch import Tensor

from dynamo_subclass_fix.torch_api.checksums import Checksum
from dynamo_subclass_fix.torch_api.tensors import plain_leaf
from dynamo_subclass_fix.tracing.backward.assumptions import changed

_version = vars(torch._C.TensorBase)["_version"].__get__


class Witness:
    """One of them as the forward pass has left it. Use it with `__torch_function__` turned off."""

    def __init__(self, tensor: Tensor, is_saved: bool, is_hooked: bool) -> None:
        self._tensor, self._version, values = weakref.ref(tensor), _version(tensor), plain_leaf(tensor)
        # A write through `.data` shows only in the values.
        self._sum = None if is_saved else Checksum(values)
        if not is_hooked:  # Hooks may want the memory freed.
            self._values = values

    def check(self) -> None:
        tensor, old = self._tensor(), self._values
        if not old.untyped_storage().nbytes():  # Sharding has freed the memory.
            return
        tensor = old if tensor is None else tensor  # Another alias may have written to the memory.
        is_moved = (Tensor.data_ptr(tensor), Tensor.stride(tensor)) != (old.data_ptr(), old.stride())
        is_written = _version(tensor) != self._version or self._differs(old)
        if is_written or (is_moved and not torch.equal(plain_leaf(tensor).to(old.device), old)):
            _refuse(tensor)

    def check_unpacked(self, unpacked: Tensor) -> None:
        """Hooks that give back a copy have kept the old values for eager too."""
        tensor = self._tensor()
        if tensor is None or not Tensor.untyped_storage(tensor).nbytes():
            return
        if Tensor.data_ptr(tensor) == Tensor.data_ptr(unpacked) and self._differs(plain_leaf(unpacked)):
            _refuse(tensor)

    def _differs(self, values: Tensor) -> bool:
        return self._sum is not None and not self._sum.matches(values)


def _refuse(tensor: Tensor) -> NoReturn:
    what = f"a {type(tensor).__name__} was modified by an inplace operation, or its `data`"
    raise RuntimeError(f"dynamo_subclass_fix: {changed(what)}.")
