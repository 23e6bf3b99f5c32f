"""Load a wrapper from a distributed checkpoint that holds it in several chunks.

Torch copies each chunk into a slice of the target. Slices share the fields that are not sharded, such as one scale for
all, and each copy would overwrite what the earlier ones need. So the chunks are kept apart until all have come.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.protocol.sharding import with_leaves
from dynamo_subclass_fix.protocol.wrapper import Wrapper, values_of
from dynamo_subclass_fix.torch_api.tensors import bytes_of, leaves_of

_WAITING = "_dynamo_subclass_fix_chunks"


def install(seams: Seams) -> None:
    seams.wrap(DefaultLoadPlanner, "resolve_tensor", _make_room, expects=("self", "read_item"))
    seams.wrap(DefaultLoadPlanner, "commit_tensor", _keep_chunk, expects=("self", "read_item", "tensor"))


def _is_chunk(planner: Any, read_item: Any, tensor: Tensor) -> bool:
    return isinstance(tensor, Wrapper) and tensor.shape != planner.lookup_tensor(read_item.dest_index).shape


def _make_room(original: Callable[..., Tensor], planner: Any, read_item: Any) -> Tensor:
    place = original(planner, read_item)
    if not _is_chunk(planner, read_item, place):
        return place
    vars(planner).setdefault(_WAITING, {}).setdefault(read_item.dest_index, {})[read_item.dest_offsets] = place, None
    return with_leaves([place], lambda leaves: leaves[0].clone())


def _keep_chunk(original: Callable[..., None], planner: Any, read_item: Any, tensor: Tensor) -> None:
    if chunks := vars(planner).get(_WAITING, {}).get(read_item.dest_index):
        chunks[read_item.dest_offsets] = chunks[read_item.dest_offsets][0], tensor
        whole = planner.lookup_tensor(read_item.dest_index).detach()
        if sum(chunk.numel() for _, chunk in chunks.values() if chunk is not None) == whole.numel():
            _join(whole, vars(planner)[_WAITING].pop(read_item.dest_index))
    original(planner, read_item, tensor)


@torch.no_grad()
def _join(whole: Tensor, chunks: dict[torch.Size, tuple[Wrapper, Wrapper]]) -> None:
    """Field by field, which is exact, if the chunks agree on what they share. Otherwise by way of their values."""
    fields = [pair for place, chunk in chunks.values() for pair in zip(leaves_of(place), leaves_of(chunk))]
    for target, source in fields:
        target.copy_(source)
    if all(torch.equal(bytes_of(target), bytes_of(source)) for target, source in fields):
        return
    values = torch.empty(whole.shape, dtype=whole.dtype, device=whole.device)
    for offsets, (_, chunk) in chunks.items():
        values[tuple(slice(start, start + length) for start, length in zip(offsets, chunk.shape))] = values_of(chunk)
    whole.copy_(values)
