"""Lists, tuples and dicts of any subclass, which `torch.utils._pytree` would take for leaves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor


def items_within(value: object) -> list[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    return [leaf for item in value for leaf in items_within(item)] if isinstance(value, (list, tuple)) else [value]


def tensors_among(value: object) -> list[Tensor]:
    return [leaf for leaf in items_within(value) if isinstance(leaf, Tensor)]


def map_within(value: object, kind: type, change: Callable[[Any], object]) -> Any:
    """`value` with each item of this kind changed. A container that holds none is kept as it is."""
    if not any(isinstance(leaf, kind) for leaf in items_within(value)):
        return value
    if isinstance(value, dict):
        return type(value)((key, map_within(item, kind, change)) for key, item in value.items())
    if isinstance(value, (list, tuple)):
        return sequence_of(type(value), [map_within(item, kind, change) for item in value])
    return change(value)


def sequence_of(cls: type, items: Sequence[object]) -> object:
    return cls(*items) if hasattr(cls, "_fields") else cls(items)
