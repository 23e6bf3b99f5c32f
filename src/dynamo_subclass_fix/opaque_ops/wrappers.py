"""Wrapper subclasses cross the operator as their inner tensors, so that `__torch_dispatch__` need not know it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Union

import torch

from dynamo_subclass_fix.opaque_ops.declaration import object_of, token_for
from dynamo_subclass_fix.torch_api.introspection import equals_its_copy
from dynamo_subclass_fix.torch_api.tensors import is_flattenable, unflatten_wrapper


class PackedWrapper(NamedTuple):
    cls: str
    context: str
    inner: tuple[tuple[str, Packing], ...]
    size: slice
    stride: slice


#: How to make a tensor out of plain ones: a wrapper, or the index of a plain tensor.
Packing = Union[PackedWrapper, int]


def unpack(tensor: Any, plain: list[torch.Tensor], keep: Callable[[Sequence[int]], slice]) -> Packing:
    """Add the plain tensors of `tensor` to `plain`. `keep` stores integers and says where."""
    if not is_flattenable(tensor):
        plain.append(tensor)
        return len(plain) - 1
    names, context = tensor.__tensor_flatten__()
    inner = tuple((name, unpack(getattr(tensor, name), plain, keep)) for name in names)
    # The graph serves every wrapper with equal metadata, so it must not follow changes to the first one's.
    snapshot = copy.deepcopy(context) if equals_its_copy(context, same_context) else context  # A handle has no copy.
    token = token_for(snapshot, lambda other: same_context(other, context))
    return PackedWrapper(token_for(type(tensor)), token, inner, keep(tensor.shape), keep(tensor.stride()))


def pack(packing: Packing, plain: Sequence[torch.Tensor], integers: Sequence[int]) -> torch.Tensor:
    if isinstance(packing, int):
        return plain[packing]
    inner = {name: pack(part, plain, integers) for name, part in packing.inner}
    size, stride = torch.Size(integers[packing.size]), tuple(integers[packing.stride])
    return unflatten_wrapper(object_of(packing.cls), inner, object_of(packing.context), size, stride)


def same_context(first: object, second: object) -> bool:
    # `repr` tells 1 from 1.0 and True.
    return first is second or (repr(first) == repr(second) and bool(first == second))
