"""Tables of rules, the rule that passes an operator on to the inner tensors, and the default rules for copies."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from dynamo_subclass_fix.protocol.fallback import refuse_passing_views
from dynamo_subclass_fix.protocol.metadata import as_text
from dynamo_subclass_fix.protocol.wrapper import Geometry, Wrapper, build, fields_of, inner_tensors, metadata_of, rewrap
from dynamo_subclass_fix.torch_api import schemas
from dynamo_subclass_fix.torch_api.schemas import Args, Kwargs, OperatorCall
from dynamo_subclass_fix.torch_api.tensors import storages_of

Rule = Callable[..., object]
aten = torch.ops.aten
_CONVERTIBLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def overloads_of(target: object) -> list[OpOverload]:
    """Empty if the target is no operator."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return [getattr(target, overload) for overload in target.overloads()]
    return [target] if isinstance(target, OpOverload) else []


def add_rule(cls: type[Wrapper], target: Any, rule: Rule) -> None:
    for key in overloads_of(target) or [target]:
        cls._rules[key] = rule
        if isinstance(key, OpOverload) and schemas.is_composite(key):
            cls._rules[key.overloadpacket.__name__] = key.overloadpacket


def lookup(types: Iterable[type], key: object) -> list[Any]:
    """What these classes and their bases have for the key, the most derived first."""
    found = []
    for cls in types:
        for base in cls.__mro__[: -len(Wrapper.__mro__)]:
            entry = vars(base).get("_rules", {}).get(key)
            if entry is not None and entry not in found:
                found.append(entry)
    return found


def first_answer(rules: Iterable[Rule], args: Args, kwargs: Kwargs) -> object:
    for rule in rules:
        result = rule(*args, **kwargs)
        if result is not NotImplemented:
            return result
    return NotImplemented


class InnerRule:
    """Applies an operator to each chosen inner tensor, and wraps the results as the argument was wrapped."""

    def __init__(self, owner: type[Wrapper], operator: OpOverload, names: Sequence[str] | None) -> None:
        self.owner, self.operator, self.names = owner, operator, names

    def __repr__(self) -> str:
        return f"apply_to_inner({self.operator}, fields={self.names})"

    def __call__(self, *args: object, **kwargs: object) -> object:
        call = OperatorCall(self.operator, args, kwargs)
        first, *others = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, self.owner))
        written = call.written_tensors()
        if (
            schemas.changes_geometry(self.operator)
            or any(type(other) is not type(first) or metadata_of(other) != metadata_of(first) for other in others)
            or any(not isinstance(target, self.owner) for target in written)
        ):
            return NotImplemented
        inner = inner_tensors(first)
        results = {name: self._on_field(name, call) for name in inner if name in (self.names or inner)}
        if not results:
            return NotImplemented
        sample = next(iter(results.values()))
        if written:
            return sample
        if isinstance(sample, torch.Tensor):
            return self._checked(self._wrap(first, results), call)
        if not isinstance(sample, (list, tuple)) or len({len(result) for result in results.values()}) > 1:
            raise TypeError(f"{self.owner.__name__}.{self!r} does not give matching tensors for {list(results)}")
        pieces = [self._wrap(first, dict(zip(results, piece))) for piece in zip(*results.values())]
        return self._checked(type(sample)(pieces), call)

    def _on_field(self, name: str, call: OperatorCall) -> Any:
        return call.run_on(lambda value: getattr(value, name) if isinstance(value, self.owner) else value)

    def _wrap(self, model: Wrapper, changed: Mapping[str, torch.Tensor]) -> Wrapper:
        refuse_passing_views(*changed.values())
        inner, fields = inner_tensors(model), fields_of(model)
        if not schemas.is_view(self.operator):
            fields.update({name: tensor.clone() for name, tensor in inner.items() if name not in changed})
        keeps_dtypes = all(tensor.dtype == inner[name].dtype for name, tensor in changed.items())
        return build(type(model), {**fields, **changed}, model.dtype if keeps_dtypes else None)

    def _checked(self, result: object, call: OperatorCall) -> object:
        """A packed or per-row field does not take every view as the whole tensor does."""
        if schemas.is_view(self.operator):
            expected = self.operator(Geometry.of(call.args[0]).on_meta(), *call.args[1:], **call.kwargs)
            got, want = ([tuple(view.shape) for view in tree_leaves(views)] for views in (result, expected))
            if got != want:
                raise RuntimeError(
                    f"{self.owner.__name__}.{self!r} gives shape {got[0]} where {want[0]} is due. "
                    f"This view needs a rule of its own: see {self.owner.__name__}.implements."
                )
        return result


def _alias(wrapper: Wrapper) -> Wrapper:
    return rewrap(wrapper, **{name: aten.detach.default(inner) for name, inner in inner_tensors(wrapper).items()})


def _to_copy(
    wrapper: Wrapper,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    memory_format: torch.memory_format | None = None,
    **placement: object,
) -> Wrapper:
    old = Geometry.of(wrapper)
    dtype, memory_format = dtype or old.dtype, memory_format or torch.preserve_format
    if layout not in (None, torch.strided) or (dtype != old.dtype and not {dtype, old.dtype} <= {*_CONVERTIBLE}):
        return NotImplemented

    def copied(inner: Tensor) -> Tensor:
        fits = memory_format == torch.contiguous_format or inner.dim() == len(old.shape)
        return aten._to_copy.default(
            inner,
            dtype=dtype if inner.dtype == old.dtype else inner.dtype,
            memory_format=memory_format if fits else torch.preserve_format,
            **placement,
        )

    copies = {name: copied(inner) for name, inner in inner_tensors(wrapper).items()}
    stride = torch.empty_like(old.on_meta(), memory_format=memory_format).stride()
    return rewrap(wrapper, Geometry(old.shape, stride, dtype), **copies)


def _copy_(target: Wrapper, source: Wrapper, non_blocking: bool = False) -> Wrapper:
    if type(target) is not type(source):
        return NotImplemented
    if difference := _first_difference(target, source):
        if hasattr(target, "assign"):
            return NotImplemented
        raise RuntimeError(f"Cannot copy one {type(target).__name__} into another: {difference}")
    written = storages_of(target)
    # A field that lies in the target's memory could be overwritten before its turn.
    sources = {name: t.clone() if storages_of(t) & written else t for name, t in inner_tensors(source).items()}
    for name, inner in inner_tensors(target).items():
        inner.copy_(sources[name], non_blocking)
    return target


def _first_difference(target: Wrapper, source: Wrapper, prefix: str = "") -> str | None:
    """Why the inner tensors cannot be copied one by one. Checked in full first, so that no copy stops half way."""
    for name, ours in fields_of(target).items():
        theirs = getattr(source, name)
        if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
            is_castable = ours.dtype == theirs.dtype or {ours.dtype, theirs.dtype} <= {*_CONVERTIBLE}
            differs = ours.shape != theirs.shape or not is_castable
            if not differs and isinstance(ours, Wrapper) and type(theirs) is type(ours):
                nested = None if hasattr(ours, "assign") else _first_difference(ours, theirs, f"{prefix}{name}.")
                if nested:
                    return nested
        else:
            differs = isinstance(ours, Tensor) or isinstance(theirs, Tensor) or ours != theirs
        if differs:
            return f"`{prefix}{name}` is {summary(ours)} in the target and {summary(theirs)} in the source"
    return None


def summary(value: object) -> str:
    """A field in a few words, without reading any data."""
    if isinstance(value, Wrapper):
        return repr(value)
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return repr(value) if type(value).__repr__ is not object.__repr__ else as_text(value)


#: Every class starts with these, so that aliases, copies and conversions keep the wrapper.
COPYING_RULES: dict[object, Rule] = {
    aten.alias.default: _alias,
    aten.detach.default: _alias,
    aten.clone.default: _to_copy,
    aten._to_copy.default: _to_copy,
    aten.copy_.default: _copy_,
}
