"""What kind of tensor this is, and what it is stored in. Torch has no public way to ask."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch


def is_wrapper_class(cls: Any) -> bool:
    return cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_flattenable(tensor: torch.Tensor) -> bool:
    return hasattr(type(tensor), "__tensor_flatten__") and hasattr(type(tensor), "__tensor_unflatten__")


def leaves_of(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The innermost tensors, through wrappers of any kind."""
    if is_flattenable(tensor):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), torch.Tensor):
                yield from leaves_of(inner)
    else:
        yield tensor


def storages_of(tensor: torch.Tensor) -> set[int]:
    """Numbers that tensors have in common if they share memory. Unlike addresses, fake tensors have them too."""
    with torch._C.DisableTorchFunctionSubclass():
        return {leaf.untyped_storage()._cdata for leaf in leaves_of(tensor) if leaf.layout is torch.strided}


def is_no_grad_view(tensor: torch.Tensor) -> bool:
    """Whether it is a view that was made with grad mode off, or a view of such a view."""
    modes_without_grad = ("NO_GRAD_MODE", "INFERENCE_MODE")
    return torch.Tensor._is_view(tensor) and torch._C._autograd._get_creation_meta(tensor).name in modes_without_grad
