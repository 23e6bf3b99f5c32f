"""The flatten protocol for a wrapper subclass that someone else owns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from dynamo_subclass_fix.protocol import old_releases
from dynamo_subclass_fix.protocol.metadata import as_text, checked_metadata, own_attributes
from dynamo_subclass_fix.protocol.wrapper import Geometry, assemble, is_outer_size_usable, is_real, unique_hash
from dynamo_subclass_fix.torch_api.tensors import is_wrapper_class


class _Context(tuple):
    """The class, the dtype and the metadata. What it remembers of a trace takes no part in comparisons."""

    traced: Sequence[Geometry] = ()


def adopt(cls: Any, ignore: Sequence[str]) -> None:
    if torch.Tensor not in getattr(cls, "__mro__", ()):
        raise TypeError(f"adopt() takes a subclass of torch.Tensor, not {cls!r}")
    if not is_wrapper_class(cls):
        raise TypeError(f"{cls.__name__} has no __torch_dispatch__, so it is no wrapper and needs no flatten protocol")
    if getattr(cls, "__tensor_flatten__", _flatten) is not _flatten:
        raise TypeError(f"{cls.__name__} already has the flatten protocol")
    cls._not_flattened = (ignore,) if isinstance(ignore, str) else tuple(ignore)
    cls.__tensor_flatten__ = _flatten
    cls.__tensor_unflatten__ = staticmethod(_unflatten)
    cls._stable_hash_for_caching = unique_hash
    setattr(cls, old_releases.METADATA_TEXT, property(lambda self: as_text(self.__tensor_flatten__())))
    old_releases.allow_construction_in_graph(cls)


def _flatten(self: Any) -> tuple[list[str], _Context]:
    cls = type(self)
    state = {name: value for name, value in sorted(own_attributes(self).items()) if name not in cls._not_flattened}
    names = [name for name, value in state.items() if isinstance(value, torch.Tensor)]
    if not names:
        raise TypeError(f"This {cls.__name__} has no attribute that is a tensor")
    metadata = tuple(
        (name, checked_metadata(value, f"{cls.__name__}.{name}")) for name, value in state.items() if name not in names
    )
    outer = Geometry.of(self)
    context = _Context((cls, outer.dtype, tuple(names), metadata))
    if old_releases.is_cut_off_from_inner(outer.shape, outer.stride):
        context.traced = [Geometry.of(state[name]) for name in names]
    return old_releases.flattened_names(names), context


def _unflatten(inner: dict[str, torch.Tensor], context: _Context, size: Any = None, stride: Any = None) -> object:
    cls, dtype, names, metadata = context
    if not is_outer_size_usable(size, stride, inner.values()):
        size, stride = _from_inner(size, stride, [inner[name] for name in names], context)
    state = {**dict.fromkeys(cls._not_flattened), **dict(metadata), **inner}
    return assemble(cls, state, Geometry(size, stride, dtype))


def _from_inner(size: Any, stride: Any, inner: Sequence[torch.Tensor], context: _Context) -> Sequence[object]:
    geometries = [Geometry.of(tensor) for tensor in inner]
    if size is None:
        return geometries[0][:2]
    if all(map(is_real, inner)):
        return _evaluated((size, stride), context.traced, geometries, context[0])
    alike = (found[:2] for found in geometries if found.shape == size and found.stride == tuple(stride))
    return next(alike, (size, stride))


def _evaluated(outer: Any, traced: Sequence[Geometry], real: Sequence[Geometry], cls: type) -> list[list[int]]:
    """Symbolic outer sizes, given what the symbolic sizes of the inner tensors have turned out to be."""
    known = {
        symbol.node.expr: number  # type: ignore[attr-defined]
        for before, now in zip(traced, real)
        for symbol, number in zip((*before.shape, *before.stride), (*now.shape, *now.stride))
        if isinstance(symbol, torch.SymInt)
    }

    def value(length: Any) -> int:
        result = length.node.expr.xreplace(known) if isinstance(length, torch.SymInt) else length
        if getattr(result, "free_symbols", None):
            raise RuntimeError(
                f"The dynamic shape of a {cls.__name__} that compiled code returns does not follow from its inner "
                f"tensors, which torch {torch.__version__} needs. Compile with dynamic=False."
            )
        return int(result)

    return [[value(length) for length in lengths] for lengths in outer]
