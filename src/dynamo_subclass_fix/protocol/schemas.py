"""Which arguments an operator writes or aliases, and whether it is random."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves


@functools.cache
def is_view(operator: OpOverload) -> bool:
    return any(result.alias_info and not result.alias_info.is_write for result in operator._schema.returns)


def changes_geometry(operator: OpOverload) -> bool:
    return torch.Tag.inplace_view in operator.tags


@functools.cache
def is_composite(operator: OpOverload) -> bool:
    """Autograd replaces such an operator with others, so `__torch_dispatch__` sees it only in inference mode."""
    name = operator.name()
    return torch._C._dispatch_has_kernel(name) and (
        torch._C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd")
        and not torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")
    )


def is_collective(operator: OpOverload) -> bool:
    return operator.namespace == "c10d"


@functools.cache
def _written_names(operator: OpOverload) -> tuple[str, ...]:
    arguments, name = operator._schema.arguments, operator.overloadpacket.__name__
    declared = tuple(argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write)
    # These write without saying so in their schemas.
    if is_collective(operator) and name.endswith("_"):
        return declared or (arguments[0].name,)
    if "batch_norm" in name and not any(word in name for word in ("backward", "functional", "no_")):
        return (*declared, "running_mean", "running_var")
    return declared


def _by_name(operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {**{argument.name: value for argument, value in zip(operator._schema.arguments, args)}, **kwargs}


def written_tensors(operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    names = _written_names(operator)
    if not names:
        return []
    given = _by_name(operator, args, kwargs)
    if given.get("training") is False:
        names = tuple(name for name in names if not name.startswith("running_"))
    return [leaf for leaf in tree_leaves([given.get(name) for name in names]) if isinstance(leaf, torch.Tensor)]


def draws_random_numbers(operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    defaults = {argument.name: argument.default_value for argument in operator._schema.arguments}
    given = {**defaults, **_by_name(operator, args, kwargs)}
    return not any(given.get(switch) == 0 for switch in ("dropout_p", "dropout", "train", "training"))


def with_written_results(operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Any:
    """An operator that writes an argument returns that very argument."""
    schema = operator._schema
    if not schema.is_mutable:
        return result
    if not schema.returns:
        return None
    given = _by_name(operator, args, kwargs)
    sources = {frozenset(a.alias_info.before_set): given.get(a.name) for a in schema.arguments if a.alias_info}
    is_single = len(schema.returns) == 1
    results = [
        sources[frozenset(returned.alias_info.before_set)]
        if returned.alias_info
        else (result if is_single else result[index])
        for index, returned in enumerate(schema.returns)
    ]
    return results[0] if is_single else tuple(results)
