"""Sources that lead through a slice of a `ModuleList` or a `Sequential`."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch._dynamo.source import ChainedSource, GetItemSource, NNModuleSource


def without_module_slices(source: Any) -> Any:
    """`layers[2:][1]` as `layers[3]`. Reading the former builds a new module, in Python, on every call."""
    if not isinstance(source, ChainedSource):
        return source
    base = without_module_slices(source.base)
    if type(source) is GetItemSource and type(source.index) is int and isinstance(base, NNModuleSource):
        sliced = base.base
        if type(sliced) is GetItemSource and sliced.index_is_slice:
            window = sliced.unpack_slice()
            start, step = window.start or 0, window.step or 1
            if min(start, step, source.index) >= 0:  # Otherwise the position depends on the length.
                return GetItemSource(sliced.base, start + source.index * step)
    return source if base is source.base else dataclasses.replace(source, base=base)
