"""What `torch.distributed` may do with a wrapper: cut it, pad it, send it and gather it, always as its packed fields.

A program gets none of these rules. A write to its slice could change a field that the rest of the tensor shares.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from dynamo_subclass_fix.protocol import sharding
from dynamo_subclass_fix.protocol.callers import calling_module
from dynamo_subclass_fix.protocol.sharding import Extent, ShardingError
from dynamo_subclass_fix.protocol.wrapper import Geometry, Wrapper, metadata_of, rewrap
from dynamo_subclass_fix.torch_api import schemas
from dynamo_subclass_fix.torch_api.schemas import OperatorCall, tensors_in
from dynamo_subclass_fix.torch_api.tensors import leaves_of


def is_called_by_distributed() -> bool:
    return calling_module().startswith("torch.distributed.")


def _slice(wrapper: Wrapper, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> object:
    span = range(wrapper.shape[dim])[start:end]
    if step != 1 or len(span) == wrapper.shape[dim]:
        return NotImplemented
    return _parts(wrapper, dim, [len(span)], span.start)[0]


def _parts(wrapper: Wrapper, dim: int, lengths: Sequence[int], start: int = 0) -> list[Wrapper]:
    dim, parts = dim % wrapper.dim(), []
    for length, first in zip(lengths, itertools.accumulate(lengths, initial=start)):
        part = sharding.part_of(wrapper, dim, first, length)
        parts.append(rewrap(part, Geometry(part.shape, wrapper.stride(), wrapper.dtype)))
    return parts


def _split(wrapper: Wrapper, length: int, dim: int = 0) -> list[Wrapper]:
    total = wrapper.shape[dim]
    return _parts(wrapper, dim, [min(length, total - start) for start in range(0, total, length)])


def _new(wrapper: Wrapper, size: Sequence[int], dtype: torch.dtype | None = None, **_: object) -> object:
    """FSDP2 makes room for its shard so, and fills it at once."""
    if dtype not in (None, wrapper.dtype):
        return NotImplemented
    if 0 in size:
        raise ShardingError(f"dynamo_subclass_fix: a rank has no part of a {type(wrapper).__name__}. Use fewer ranks.")
    dims = [dim for dim, lengths in enumerate(zip(size, wrapper.shape)) if lengths[0] != lengths[1]] or [0]
    if len(size) != wrapper.dim() or len(dims) > 1:
        return NotImplemented
    return sharding.blank_of_length(wrapper, dims[0], size[dims[0]])


def _pad(wrapper: Wrapper, pad: Sequence[int], value: float = 0) -> object:
    """An uneven shard is padded at its end for a collective, and the padding is never read."""
    *others, extra = pad
    dim = wrapper.dim() - len(pad) // 2
    if any(others) or extra < 0:
        return NotImplemented
    padded = sharding.blank_of_length(wrapper, dim, wrapper.shape[dim] + extra)
    sharding.part_of(padded, dim, 0, wrapper.shape[dim]).copy_(wrapper)
    return padded


def _cat(tensors: Sequence[Any], dim: int = 0) -> object:
    return sharding.joined(tensors, dim % tensors[0].dim()) if _are_alike(tensors) else NotImplemented


def _are_alike(tensors: Sequence[Any]) -> bool:
    return len(set(map(type, tensors))) == 1 and isinstance(tensors[0], Wrapper)


def _all_gather(wrapper: Wrapper, ranks: int, group: object) -> Wrapper:
    collectives = torch.ops._c10d_functional
    gathered = (
        collectives.wait_tensor(collectives.all_gather_into_tensor(part, ranks, group)) for part in _to_send(wrapper)
    )
    return _from_gathered(wrapper, ranks, list(gathered))


def _to_send(shard: Wrapper) -> list[Tensor]:
    """Its innermost tensors, laid out so that the ranks' can be put one after another."""
    parts = []

    def note(leaves: Sequence[Tensor], extent: Extent | None) -> Tensor:
        parts.append((leaves[0][None] if extent is None else leaves[0].movedim(extent.dim, 0)).contiguous())
        return leaves[0]

    sharding.resized([shard], 0, shard.shape[0], note)
    return parts


def _from_gathered(shard: Wrapper, ranks: int, parts: Sequence[Tensor]) -> Wrapper:
    """The whole, in the memory of `parts`."""
    waiting = iter(parts)

    def take(_: Sequence[Tensor], extent: Extent | None) -> Tensor:
        part = next(waiting)
        if extent is not None:
            return part.movedim(0, extent.dim)
        return sharding.one_for_all(shard, part.unbind())

    return sharding.resized([shard], 0, shard.shape[0] * ranks, take)


def _exchange(call: OperatorCall) -> object:
    """One collective for each innermost tensor. The last has ended too when this returns."""
    wrappers: list[Any] = tensors_in(call.args)
    if not _are_alike(wrappers) or any(metadata_of(each) != metadata_of(wrappers[0]) for each in wrappers):
        return NotImplemented
    for leaves in zip(*map(leaves_of, wrappers)):
        # Gloo knows few dtypes, and takes only contiguous memory.
        buffers = [leaf.detach().contiguous() for leaf in leaves]
        as_bytes = iter([buffer.view(-1).view(torch.uint8) for buffer in buffers])
        _, work = call.operator(*tree_map_only(Wrapper, functools.partial(next, as_bytes), call.args))
        if work is not None:
            torch.distributed.Work.unbox(work).wait()
        for leaf, buffer in zip(leaves, buffers):
            if not leaf.is_contiguous():
                leaf.copy_(buffer)
    return call.args[0], work


_RULES: dict[str, Callable[..., object]] = {
    "aten::slice.Tensor": _slice,
    "aten::split.Tensor": _split,
    "aten::split_with_sizes": lambda wrapper, lengths, dim=0: _parts(wrapper, dim, lengths),
    "aten::new_zeros": _new,
    "aten::new_empty": _new,
    "aten::constant_pad_nd": _pad,
    "aten::cat": _cat,
    "_c10d_functional::all_gather_into_tensor": _all_gather,
    "_c10d_functional::wait_tensor": lambda wrapper: wrapper,
    "_c10d_functional::_wrap_tensor_autograd": rewrap,
}
_EXCHANGES = ("c10d::scatter_", "c10d::broadcast_")


def rules_for(call: OperatorCall, own: Sequence[Callable[..., object]]) -> list[Callable[..., object]]:
    """`own` are the class's rules. They come first only if it declares no sharding, and so may do it all by hand."""
    name = call.operator.name()
    if (name not in _RULES and name not in _EXCHANGES) or not is_called_by_distributed():
        return list(own)
    ours = _RULES.get(name) or (lambda *_, **__: _exchange(call))
    first = next(each for each in tensors_in((call.args, call.kwargs)) if isinstance(each, Wrapper))
    if schemas.is_view(call.operator) and first is not call.args[0]:
        return list(own)
    return [ours, *own] if sharding.axes_of(type(first)) else [*own, ours]


def before_all_gather(
    shard: Wrapper, mesh: Any, whole: Sequence[int] | None, dtype: torch.dtype | None
) -> tuple[list[Tensor], object]:
    """Every rank knows `whole`, so all refuse together and none is left waiting."""
    ranks, name = mesh.size(), type(shard).__name__
    if whole is not None and [shard.shape[0] * ranks, *shard.shape[1:]] != list(whole):
        raise ShardingError(
            f"dynamo_subclass_fix: fully_shard can gather a {name} only from equal shares of its rows, and one of "
            f"shape {tuple(whole)} is not sharded so among {ranks} ranks. Use a number of ranks that divides "
            f"{whole[0]}, or leave this weight out of fully_shard."
        )
    shard = shard if dtype is None or not shard.is_floating_point() else shard.to(dtype)  # type: ignore[assignment]
    return _to_send(shard), (shard, ranks)


def after_all_gather(parts: Sequence[Tensor], sent: Any, out: Tensor | None) -> tuple[Wrapper, list[Tensor]] | None:
    """FSDP2 gathers into the same memory each time, so the first result stays right."""
    shard, ranks = sent
    if ranks == 1:  # Some releases then pass on only the first part.
        if out is None:
            return sharding.with_leaves([shard], lambda leaves: leaves[0].clone()), []
        for target, source in zip(leaves_of(out), leaves_of(shard)):
            target.data.copy_(source)  # Autograd may have saved the earlier copy, whose values were the same.
        return None
    if out is None or hasattr(shard, "assign"):
        whole = _from_gathered(shard, ranks, parts)
    return (whole, []) if out is None else None
