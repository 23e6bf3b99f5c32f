"""Aliases, copies and conversions, which keep the wrapper. Every class starts with these rules."""

from __future__ import annotations

import copy
from typing import Any

import torch

from dynamo_subclass_fix.protocol.metadata import as_text
from dynamo_subclass_fix.protocol.rules import Rule
from dynamo_subclass_fix.protocol.wrapper import Geometry, Wrapper, assemble, fields_of, inner_tensors, values_of
from dynamo_subclass_fix.torch_api.introspection import stored_attributes
from dynamo_subclass_fix.torch_api.tensors import storages_of

aten = torch.ops.aten
_CONVERTIBLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _alias(wrapper: Wrapper) -> Wrapper:
    aliases = {name: aten.detach.default(inner) for name, inner in inner_tensors(wrapper).items()}
    return assemble(type(wrapper), {**fields_of(wrapper), **aliases}, Geometry.of(wrapper))


def _to_copy(
    wrapper: Wrapper,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    memory_format: torch.memory_format | None = None,
    **placement: Any,
) -> Any:
    old = Geometry.of(wrapper)
    dtype, memory_format = dtype or old.dtype, memory_format or torch.preserve_format
    if layout not in (None, torch.strided) or (dtype != old.dtype and not {dtype, old.dtype} <= {*_CONVERTIBLE}):
        return NotImplemented

    def copied(inner: torch.Tensor) -> torch.Tensor:
        fits = memory_format == torch.contiguous_format or inner.dim() == len(old.shape)
        return aten._to_copy.default(
            inner,
            dtype=dtype if inner.dtype == old.dtype else inner.dtype,
            memory_format=memory_format if fits else torch.preserve_format,
            **placement,
        )

    copies = {name: copied(inner) for name, inner in inner_tensors(wrapper).items()}
    stride = torch.empty_like(old.on_meta(), memory_format=memory_format).stride()
    return assemble(type(wrapper), {**fields_of(wrapper), **copies}, Geometry(old.shape, stride, dtype))


def _copy_(target: Any, source: Any, non_blocking: bool = False) -> Any:
    if type(target) is not type(source):
        return NotImplemented
    difference = _first_difference(target, source)
    if difference is None:
        _copy_fields(target, source, non_blocking)
        return target
    if hasattr(target, "assign"):
        return NotImplemented
    raise RuntimeError(f"Cannot copy one {type(target).__name__} into another: {difference}")


def _copy_fields(target: Wrapper, source: Wrapper, non_blocking: bool) -> None:
    targets, written = inner_tensors(target), storages_of(target)
    # A field that lies in the target's memory could be overwritten before its turn.
    sources = {name: t.clone() if storages_of(t) & written else t for name, t in inner_tensors(source).items()}
    for name, inner in targets.items():
        inner.copy_(sources[name], non_blocking)


def _first_difference(target: Wrapper, source: Wrapper, prefix: str = "") -> str | None:
    """Why the inner tensors cannot be copied one by one. Checked in full first, so that no copy stops half way."""
    for name, ours in fields_of(target).items():
        theirs = getattr(source, name)
        if isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor):
            is_castable = ours.dtype == theirs.dtype or {ours.dtype, theirs.dtype} <= {*_CONVERTIBLE}
            differs = ours.shape != theirs.shape or not is_castable
            if not differs and isinstance(ours, Wrapper) and type(theirs) is type(ours):
                nested = None if hasattr(ours, "assign") else _first_difference(ours, theirs, f"{prefix}{name}.")
                if nested:
                    return nested
        else:
            differs = isinstance(ours, torch.Tensor) or isinstance(theirs, torch.Tensor) or ours != theirs
        if differs:
            return f"`{prefix}{name}` is {summary(ours)} in the target and {summary(theirs)} in the source"
    return None


def deep_copy(wrapper: Wrapper, memo: dict[int, Any]) -> Wrapper:
    if not wrapper.is_leaf:
        raise RuntimeError("Only graph leaves support deepcopy; call detach() first")
    duplicate = assemble(type(wrapper), copy.deepcopy(fields_of(wrapper), memo), Geometry.of(wrapper))
    memo[id(wrapper)] = duplicate
    for name, value in stored_attributes(wrapper).items():
        setattr(duplicate, name, copy.deepcopy(value, memo))
    duplicate.requires_grad_(wrapper.requires_grad)
    duplicate.grad = copy.deepcopy(wrapper.grad, memo)
    return duplicate


def summary(value: Any) -> str:
    """A field in a few words, without reading any data."""
    if isinstance(value, Wrapper):
        return repr(value)
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return repr(value) if type(value).__repr__ is not object.__repr__ else as_text(value)


DEFAULT_RULES: dict[Any, Rule] = {
    aten.alias.default: _alias,
    aten.detach.default: _alias,
    aten.clone.default: _to_copy,
    aten._to_copy.default: _to_copy,
    aten.copy_.default: _copy_,
    # Carries dense() through autograd.
    aten.alias_copy.default: lambda wrapper: values_of(wrapper).clone(),
}
