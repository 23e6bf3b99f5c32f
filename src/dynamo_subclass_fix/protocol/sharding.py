"""How a wrapper is cut along a dimension and put together again, from its class's `shard_along` declarations."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dynamo_subclass_fix.protocol.wrapper import Geometry, Wrapper, assemble, build, fields_of, inner_tensors, is_real
from dynamo_subclass_fix.torch_api.tensors import bytes_of

#: Makes a plain tensor of a result from the like tensors of the wrappers, and from the dimension that it follows.
LeafMap = Callable[[Sequence[Tensor], "Extent | None"], Tensor]


class ShardingError(NotImplementedError):
    """A wrapper cannot be sharded in this way."""


class Axis(NamedTuple):
    """The declaration for one dimension."""

    fields: Mapping[str, int]
    granularity: int | Callable[[Any], int]


class Extent(NamedTuple):
    """Along `dim`, an inner tensor has `width` entries for each `unit` entries of the outermost wrapper."""

    dim: int
    width: int
    unit: int

    def of(self, length: int) -> int:
        return -(-length // self.unit) * self.width


def declare_axis(cls: type[Wrapper], dim: int, fields: Mapping[str, int], granularity: Any) -> None:
    where, table = f"{cls.__name__}.shard_along", cls._declaration
    if type(dim) is not int or dim < 0:
        raise ValueError(f"{where}: the dimension must be 0 for the rows, 1 for the columns and so on, not {dim!r}")
    if not isinstance(fields, Mapping) or any(type(place) is not int for place in fields.values()):
        raise TypeError(f"{where} takes a dimension for each field, as in {{{table.tensors[0]!r}: 0}}, not {fields!r}")
    if not fields.keys() <= table.fields.keys() or fields.keys().isdisjoint(table.tensors):
        raise ValueError(f"{where}: {list(fields)} must be among {list(table.fields)}, and include a tensor")
    if not callable(granularity) and (type(granularity) is not int or granularity < 1):
        raise ValueError(f"{where}: granularity must be a positive integer or a function, not {granularity!r}")
    cls._axes[dim] = Axis(dict(fields), granularity)


def axes_of(cls: type[Wrapper]) -> dict[int, Axis]:
    return {dim: axis for base in reversed(cls.__mro__) for dim, axis in vars(base).get("_axes", {}).items()}


def axis_of(wrapper: Wrapper, dim: int) -> Axis:
    if (axis := axes_of(type(wrapper)).get(dim)) is None:
        name, example = type(wrapper).__name__, dict.fromkeys(inner_tensors(wrapper), dim)
        raise ShardingError(
            f"dynamo_subclass_fix: {name} does not say how it is sharded along dimension {dim}. Declare which "
            f"dimension of each field follows that one, as in `{name}.shard_along({dim}, {example})`, and leave out "
            "the fields that every shard needs whole."
        )
    return axis


def granularity_of(wrapper: Wrapper, dim: int) -> int:
    axis = axis_of(wrapper, dim)
    return axis.granularity(wrapper) if callable(axis.granularity) else axis.granularity


def _extent(wrapper: Wrapper, dim: int, name: str) -> Extent | None:
    """None for a field that every shard has whole."""
    inner, place, unit = getattr(wrapper, name), axis_of(wrapper, dim).fields.get(name), granularity_of(wrapper, dim)
    if place is None or not inner.dim():
        return None
    units, declared = -(-wrapper.shape[dim] // unit), f"{type(wrapper).__name__}.shard_along({dim}, ...)"
    if not -inner.dim() <= place < inner.dim():
        raise ShardingError(f"dynamo_subclass_fix: {declared} names dimension {place} of `{name}`, which has none such")
    if not units:
        raise ShardingError(f"dynamo_subclass_fix: a rank has no part of a {type(wrapper).__name__}. Use fewer ranks.")
    if inner.shape[place] == 1 < units:  # It is broadcast.
        return None
    if inner.shape[place] % units:
        raise ShardingError(
            f"dynamo_subclass_fix: `{name}` has {inner.shape[place]} entries for a length of {wrapper.shape[dim]}, "
            f"which is no whole number for each {unit}. Give {declared} a larger granularity."
        )
    return Extent(place % inner.dim(), inner.shape[place] // units, unit)


def require_boundaries(wrapper: Wrapper, dim: int, *places: int) -> None:
    unit = granularity_of(wrapper, dim)
    for place in places:
        if place % unit and place != wrapper.shape[dim]:
            raise ShardingError(
                f"dynamo_subclass_fix: a {type(wrapper).__name__} of shape {tuple(wrapper.shape)} cannot be cut at "
                f"{place} along dimension {dim}, as `shard_along` gives a granularity of {unit}. Use a number of ranks "
                "that leaves each a multiple of that."
            )


def resized(wrappers: Sequence[Wrapper], dim: int, length: int, change: LeafMap, start: int = 0) -> Wrapper:
    """A wrapper like the first with this length along `dim`. It begins at `start` of theirs, if it is a part of one."""
    first = wrappers[0]
    require_boundaries(first, dim, start, start + length)
    fields, declared = fields_of(first), axis_of(first, dim).fields
    for name, value in fields.items():
        if isinstance(value, Tensor):
            fields[name] = _resized_field(wrappers, name, _extent(first, dim, name), length, change, start)
        elif name in declared and value is not None:
            fields[name] = _with_length(value, declared[name], length)
    shape = [*first.shape[:dim], length, *first.shape[dim + 1 :]]
    if (found := list(build(type(first), fields, first.dtype).shape)) != shape:
        raise ShardingError(
            f"dynamo_subclass_fix: a shard of a {type(first).__name__} should have shape {tuple(shape)}, but its "
            f"dense() has {tuple(found)}. In `shard_along({dim}, ...)`, name each field that follows that dimension, "
            "also metadata that holds its length."
        )
    return assemble(type(first), fields, Geometry(shape, torch.empty(shape, device="meta").stride(), first.dtype))


def _resized_field(
    wrappers: Sequence[Wrapper], name: str, extent: Extent | None, length: int, change: LeafMap, start: int
) -> Tensor:
    parts = [getattr(wrapper, name) for wrapper in wrappers]
    if not isinstance(parts[0], Wrapper):
        return change(parts, extent)
    if extent is None:
        return with_leaves(parts, lambda leaves: change(leaves, None))

    def within(leaves: Sequence[Tensor], own: Extent | None) -> Tensor:
        if own is not None:  # Both scales together, from the outer wrapper's entries to the leaf's.
            own = _in_lowest_terms(Extent(own.dim, own.width * extent.width, own.unit * extent.unit))
        return change(leaves, own)

    return resized(parts, extent.dim, extent.of(length), within, extent.of(start))


def _in_lowest_terms(extent: Extent) -> Extent:
    common = math.gcd(extent.width, extent.unit)
    return Extent(extent.dim, extent.width // common, extent.unit // common)


def _with_length(metadata: Any, place: int, length: int) -> object:
    if not isinstance(metadata, (tuple, list)):
        return length
    items = list(metadata)
    items[place] = length
    return type(metadata)(items)


def with_leaves(wrappers: Sequence[Any], change: Callable[[Sequence[Tensor]], Tensor]) -> Any:
    """A wrapper like the first, whose innermost tensors are made from the like ones of all."""
    first = wrappers[0]
    if not isinstance(first, Wrapper):
        return change(wrappers)
    inner = {name: with_leaves([getattr(each, name) for each in wrappers], change) for name in inner_tensors(first)}
    return assemble(type(first), {**fields_of(first), **inner}, Geometry.of(first))


def part_of(wrapper: Wrapper, dim: int, start: int, length: int) -> Wrapper:
    """It shares the wrapper's memory."""

    def cut(leaves: Sequence[Tensor], extent: Extent | None) -> Tensor:
        if extent is None:
            return leaves[0].detach()
        first = extent.of(start)
        return leaves[0].narrow(extent.dim, first, min(extent.of(length), leaves[0].shape[extent.dim] - first))

    return resized([wrapper], dim, length, cut, start)


def blank_of_length(wrapper: Wrapper, dim: int, length: int) -> Wrapper:
    """Room for a shard. The fields that follow the dimension hold zeros."""

    def blank(leaves: Sequence[Tensor], extent: Extent | None) -> Tensor:
        if extent is None:
            return leaves[0].clone()
        shape = list(leaves[0].shape)
        shape[extent.dim] = extent.of(length)
        return leaves[0].new_zeros(shape)

    return resized([wrapper], dim, length, blank)


def joined(wrappers: Sequence[Wrapper], dim: int) -> Wrapper:
    def join(leaves: Sequence[Tensor], extent: Extent | None) -> Tensor:
        return one_for_all(wrappers[0], leaves).clone() if extent is None else torch.cat(list(leaves), extent.dim)

    return resized(wrappers, dim, sum(wrapper.shape[dim] for wrapper in wrappers), join)


def one_for_all(wrapper: Wrapper, copies: Sequence[Tensor]) -> Tensor:
    """The shards' copies of a field that each has whole."""
    if is_real(copies[0]) and not copies[0].is_meta:
        first, *others = map(bytes_of, copies)
        if not all(torch.equal(first, other) for other in others):
            raise ShardingError(
                f"dynamo_subclass_fix: the shards of a {type(wrapper).__name__} differ in a field that `shard_along` "
                "leaves whole. Start every rank from the same weights, and do not change that field in assign()."
            )
    return copies[0]
