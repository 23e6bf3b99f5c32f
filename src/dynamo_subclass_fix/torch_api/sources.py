"""Dynamo's sources, which say where a value is found from the frame's variables."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch._dynamo import guards
from torch._dynamo import source as sources
from torch._dynamo.source import (
    AttrSource,
    ChainedSource,
    GetItemSource,
    GlobalSource,
    LocalSource,
    NNModuleSource,
    Source,
)
from torch._dynamo.variables import VariableTracker

from dynamo_subclass_fix.torch_api.release import RELEASE
from dynamo_subclass_fix.torch_api.trackers import Translator


def name_of_source(source: Source) -> str:
    return source.name() if callable(source.name) else source.name


def guard_helpers() -> dict[str, object]:
    """The functions that the name of a source may call."""
    return guards._get_closure_vars() if hasattr(guards, "_get_closure_vars") else vars(guards)["CLOSURE_VARS"]


def chain_of(source: Source | None) -> Iterator[Source]:
    """The source, and then each one that it is reached from."""
    while source is not None:
        yield source
        source = source.base if isinstance(source, ChainedSource) else None


def is_in_frame(source: Source) -> bool:
    """Whether a guard that is written in Python can evaluate it."""
    *_, root = chain_of(source)
    return isinstance(root, (LocalSource, GlobalSource)) and "Numpy" not in type(source).__name__


def is_in_module(source: Source) -> bool:
    return any(isinstance(step, NNModuleSource) for step in chain_of(source))


def value_of(source: Source, locals: Mapping[str, object], globals: Mapping[str, object]) -> Any:
    """Evaluate the source as a guard would, in a frame with these variables."""
    return eval(name_of_source(source), {**guard_helpers(), "L": locals, "G": globals})


def value_in(tx: Translator, source: Source) -> Any:
    """The same, in the frame that is being traced."""
    return value_of(source, tx.output.local_scope, tx.output.global_scope)


def is_one_item(source: Source) -> bool:
    """Whether it is `base[key]`, for a key that is no slice."""
    return "GetItem" in type(source).__name__ and not getattr(source, "index_is_slice", False)


def key_of(tx: Translator, item: Source) -> object:
    index = vars(item)["index"]
    return value_in(tx, index) if isinstance(index, Source) else index


def step_of(tx: Translator, source: Source) -> tuple[tuple[bool, Any], ...] | None:
    """How it is reached from its base: by no step, or by one with "is it an attribute?" and a name or a key.

    None if it is reached in some other way.
    """
    if isinstance(source, sources.AttrSource) and not source.member.startswith("__"):
        return ((True, source.member),)
    if is_one_item(source):
        return ((False, key_of(tx, source)),)
    return () if isinstance(source, NNModuleSource) else None


def unspecialised(source: Source) -> Source:
    """The same place, such that what is found there is an input of the graph and not baked into it."""
    kind: Any = source.guard_source() if callable(source.guard_source) else source.guard_source
    if RELEASE < (2, 5):
        source = without_module_slices(source)
        if kind.is_nn_module() and not kind.is_fsdp_module():
            return sources.NotNNModuleSource(source)  # type: ignore[attr-defined]
    elif kind.is_specialized_nn_module() and not kind.is_fsdp_module():
        return sources.UnspecializedNNModuleSource(source)
    return source


def without_module_slices(source: Source) -> Source:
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


def cache_around(tx: Translator, variable: VariableTracker) -> Any:
    """The `functools.lru_cache` wrapper that Dynamo bypasses in calling this variable, or None."""
    fields = vars(variable)
    if isinstance(fields.get("fn"), VariableTracker):
        fields = vars(fields["fn"].realize())
    wrapper, source = fields.get("wrapper_obj"), variable.source
    if RELEASE < (2, 5) and isinstance(source, AttrSource) and source.member == "__wrapped__":
        wrapper = value_in(tx, source.base)
    return wrapper if hasattr(wrapper, "cache_info") else None
