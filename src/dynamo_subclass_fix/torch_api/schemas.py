"""Which arguments an operator writes or aliases, and whether it is random."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map

Args = Sequence[object]
Kwargs = Mapping[str, object]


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
def written_names(operator: OpOverload) -> tuple[str, ...]:
    arguments, name = operator._schema.arguments, operator.overloadpacket.__name__
    declared = tuple(argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write)
    # These write without saying so in their schemas.
    if is_collective(operator) and name.endswith("_"):
        return declared or (arguments[0].name,)
    if "batch_norm" in name and not any(word in name for word in ("backward", "functional", "no_")):
        return (*declared, "running_mean", "running_var")
    return declared


def tensors_in(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class OperatorCall(NamedTuple):
    operator: OpOverload
    args: Sequence[Any]
    kwargs: Kwargs

    def run_on(self, change: Callable[[object], object]) -> Any:
        """Call the operator with `change` applied to each argument, and to each item of a list."""
        args, kwargs = tree_map(change, (self.args, self.kwargs))
        return self.operator(*args, **kwargs)

    def _by_name(self) -> dict[str, object]:
        return {**{a.name: value for a, value in zip(self.operator._schema.arguments, self.args)}, **self.kwargs}

    def written_tensors(self) -> list[torch.Tensor]:
        names = written_names(self.operator)
        if not names:
            return []
        given = self._by_name()
        if given.get("training") is False:
            names = tuple(name for name in names if not name.startswith("running_"))
        return tensors_in([given.get(name) for name in names])

    def draws_random_numbers(self) -> bool:
        if torch.Tag.nondeterministic_seeded not in self.operator.tags:
            return False
        given = {**{a.name: a.default_value for a in self.operator._schema.arguments}, **self._by_name()}
        return not any(given.get(switch) == 0 for switch in ("dropout_p", "dropout", "train", "training"))

    def with_written_results(self, result: Any) -> object:
        """An operator that writes an argument returns that very argument."""
        schema = self.operator._schema
        if not schema.is_mutable:
            return result
        given, is_single = self._by_name(), len(schema.returns) == 1
        sources = {frozenset(a.alias_info.before_set): given.get(a.name) for a in schema.arguments if a.alias_info}
        made = [result] if is_single else result
        aliases = enumerate(returned.alias_info for returned in schema.returns)
        results = [sources[frozenset(alias.before_set)] if alias else made[index] for index, alias in aliases]
        return results[0] if is_single else tuple(results) or None
