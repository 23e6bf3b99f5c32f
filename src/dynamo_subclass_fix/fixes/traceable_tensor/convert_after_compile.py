"""`Module.to` converts a wrapper parameter with `swap_tensors`, which refuses a tensor that has weak references.

Compilers keep some to the inputs they have seen. Setting `.data`, as `Module.to` does for a plain parameter, leaves
them valid.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.protocol.wrapper import Wrapper


def install(seams: Seams) -> None:
    seams.wrap(torch.utils, "swap_tensors", _swap, expects=("t1", "t2"))


def _swap(original: Callable[..., None], t1: torch.Tensor, t2: torch.Tensor) -> None:
    if weakref.getweakrefs(t1) and _differ_only_in_data(t1, t2):
        t1.data, t2.data = t2.data, t1.data
    else:
        original(t1, t2)


def _differ_only_in_data(first: torch.Tensor, second: torch.Tensor) -> bool:
    return (
        isinstance(first, Wrapper)
        and type(first) is type(second)
        and first.requires_grad == second.requires_grad
        and all(tensor.is_leaf and tensor.grad is None for tensor in (first, second))
    )
