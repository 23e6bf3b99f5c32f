"""Each class's table of rules, and the rule that passes an operator on to the inner tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map

from dynamo_subclass_fix.protocol import schemas
from dynamo_subclass_fix.protocol.fallback import refuse_passing_views
from dynamo_subclass_fix.protocol.wrapper import Geometry, Wrapper, build, fields_of, inner_tensors, metadata_of

Rule = Callable[..., Any]


def overloads_of(target: Any) -> list[OpOverload]:
    """Empty if the target is no operator."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return [getattr(target, overload) for overload in target.overloads()]
    return [target] if isinstance(target, OpOverload) else []


def add_rule(cls: type, target: Any, rule: Rule) -> None:
    table = vars(cls)["_rules"]
    for key in overloads_of(target) or [target]:
        table[key] = rule
        if isinstance(key, OpOverload) and schemas.is_composite(key):
            vars(cls)["_composites"][key.overloadpacket.__name__] = key.overloadpacket


def lookup(types: Iterable[type], table: str, key: Any) -> list[Any]:
    """What these classes and their bases have for the key, the most derived first."""
    found: list[Any] = []
    for cls in types:
        for base in cls.__mro__[: -len(Wrapper.__mro__)]:
            entry = vars(base).get(table, {}).get(key)
            if entry is not None and entry not in found:
                found.append(entry)
    return found


def first_answer(rules: Iterable[Rule], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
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

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        operator = self.operator
        first, *others = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, self.owner))
        written = schemas.written_tensors(operator, args, kwargs)
        if (
            schemas.changes_geometry(operator)
            or any(type(other) is not type(first) or metadata_of(other) != metadata_of(first) for other in others)
            or any(not isinstance(target, self.owner) for target in written)
        ):
            return NotImplemented
        inner = inner_tensors(first)
        results = {name: self._on_field(name, args, kwargs) for name in inner if name in (self.names or inner)}
        if not results:
            return NotImplemented
        sample = next(iter(results.values()))
        if written:
            return sample
        if isinstance(sample, torch.Tensor):
            return self._checked(self._wrap(first, results), args, kwargs)
        if not isinstance(sample, (list, tuple)) or len({len(result) for result in results.values()}) > 1:
            raise TypeError(f"{self.owner.__name__}.{self!r} does not give matching tensors for {list(results)}")
        pieces = [self._wrap(first, dict(zip(results, piece))) for piece in zip(*results.values())]
        return self._checked(type(sample)(pieces), args, kwargs)

    def _on_field(self, name: str, args: Any, kwargs: Any) -> Any:
        args, kwargs = tree_map(lambda a: getattr(a, name) if isinstance(a, self.owner) else a, (args, kwargs))
        return self.operator(*args, **kwargs)

    def _wrap(self, model: Wrapper, changed: Mapping[str, torch.Tensor]) -> Wrapper:
        refuse_passing_views(*changed.values())
        inner, fields = inner_tensors(model), fields_of(model)
        if not schemas.is_view(self.operator):
            fields.update({name: tensor.clone() for name, tensor in inner.items() if name not in changed})
        keeps_dtypes = all(tensor.dtype == inner[name].dtype for name, tensor in changed.items())
        return build(type(model), {**fields, **changed}, model.dtype if keeps_dtypes else None)

    def _checked(self, result: Any, args: Any, kwargs: Any) -> Any:
        """A packed or per-row field does not take every view as the whole tensor does."""
        if schemas.is_view(self.operator):
            expected = self.operator(Geometry.of(args[0]).on_meta(), *args[1:], **kwargs)
            got, want = ([tuple(view.shape) for view in tree_leaves(views)] for views in (result, expected))
            if got != want:
                raise RuntimeError(
                    f"{self.owner.__name__}.{self!r} gives shape {got[0]} where {want[0]} is due. "
                    f"This view needs a rule of its own: see {self.owner.__name__}.implements."
                )
        return result
