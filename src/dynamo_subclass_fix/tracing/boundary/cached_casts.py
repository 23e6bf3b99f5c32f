"""Autocast casts a trained leaf once in its outermost block, and goes on using that copy. A compiled graph casts anew.

So a call puts the copies into autocast's cache, as eager would, and is given their values once the leaves have changed.
"""

from __future__ import annotations

import collections
import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph

from dynamo_subclass_fix.torch_api.compilation import Compiled
from dynamo_subclass_fix.torch_api.frames import without_dispatch_modes
from dynamo_subclass_fix.torch_api.modes import OwnThreadsMode
from dynamo_subclass_fix.torch_api.operators import active_autocasts, autocast_depth
from dynamo_subclass_fix.torch_api.tensors import bytes_of
from dynamo_subclass_fix.tracing.boundary.cast_leaves import CastLeaf, cast_leaves

_REMEDY = "End the block before that, or give it `cache_enabled=False`"


class _Cast(NamedTuple):
    values: Tensor
    was_cached: bool


class _TakingOperands(OwnThreadsMode):
    def __init__(self) -> None:
        super().__init__()
        self.casts: list[_Cast] = []
        self._has_cast = False

    def __torch_dispatch__(self, operator: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if operator is not torch.ops.aten.addmm.default:
            self._has_cast = True
            return operator(*args, **(kwargs or {}))
        self.casts.append(_Cast(args[0], not self._has_cast))
        self._has_cast = False
        return args[1].clone()


def _eagers_casts(leaves: list[Tensor], dtype: torch.dtype) -> list[_Cast]:
    """The cache shows itself only in an operator's operands. This call saves none for autograd, and is cut short."""
    nothing = Tensor.new_empty(leaves[0], 0, 0, dtype=dtype)
    torch.autocast_increment_nesting()  # The program may have turned autocast on without a block.
    try:
        # Without grad mode, older releases would keep a cast that has no history, and lose later gradients.
        with torch.enable_grad(), torch.autocast(nothing.device.type, dtype), _TakingOperands() as mode:
            for leaf in leaves:
                torch.addmm(leaf, nothing, nothing)
    finally:
        torch.autocast_decrement_nesting()
    return mode.casts


@functools.cache
def _caches_in_inference_mode() -> bool:
    """Ask this in that mode, within a block."""
    with torch.inference_mode(False):
        leaf = torch.zeros(1, dtype=torch.float32, device="cpu", requires_grad=True)
    return _eagers_casts([leaf] * 2, torch.bfloat16)[1].was_cached


def _has_values(leaf: Tensor) -> bool:
    """Sharding frees a weight's memory between uses."""
    return bool(Tensor.numel(leaf) and Tensor.untyped_storage(leaf).nbytes())


def _may_differ(casts: list[Tensor], leaves: list[Tensor]) -> list[bool]:
    """A comparison waits for the device, so there is one for all. A NaN counts as a difference."""
    with torch.no_grad():
        fresh = [Tensor.to(leaf, cast.dtype) for cast, leaf in zip(casts, leaves)]
        if any(cast.shape != each.shape for cast, each in zip(casts, fresh)):
            return [True] * len(casts)
        torch._foreach_sub_(fresh, casts)
        return torch.stack(torch._foreach_norm(fresh, 1)).ne(0).tolist()


def _put_in_eagers_values(group: list[CastLeaf], inputs: list[Tensor]) -> None:
    """For leaves on one device, which are cast to one dtype."""
    if not (present := [about for about in group if _has_values(inputs[about.place])]):
        return
    casts = _eagers_casts([inputs[about.place] for about in present], group[0].dtype)
    if old := {about: cast.values for about, cast in zip(present, casts) if cast.was_cached}:
        suspects = _may_differ(list(old.values()), [inputs[about.place] for about in old])
        for about in itertools.compress(old, suspects):
            inputs[about.place] = _with_values_of(old[about], inputs[about.place], about.is_only_cast)


def _with_values_of(cast: Tensor, leaf: Tensor, is_only_cast: bool) -> Tensor:
    """The leaf, or a tensor that has the cast's values and passes its gradient on to the leaf."""
    alias = Tensor._make_subclass(Tensor, leaf)
    if cast.shape == alias.shape and torch.equal(bytes_of(cast), bytes_of(alias.to(cast.dtype))):
        return leaf
    happened = "dynamo_subclass_fix: a weight has changed within an `autocast` block"
    if not is_only_cast or cast.shape != alias.shape:
        raise RuntimeError(
            f"{happened}. Eager would go on using its old values, which compiled code cannot where the weight has "
            f"another size, or is also needed in full precision or in a subgraph. {_REMEDY}."
        )
    warnings.warn(f"{happened}, which goes on using its old values, as in eager. {_REMEDY}.", stacklevel=1)
    with torch.enable_grad():
        return alias.new_empty_strided(alias.shape, alias.stride()).copy_(cast)


def _as_eager_sees(groups: list[list[CastLeaf]], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    if not (groups and (autocast_depth() or active_autocasts()) and torch.is_autocast_cache_enabled()):
        return inputs
    seen = list(inputs)
    with torch._C.DisableTorchFunction(), without_dispatch_modes():
        for group in groups if not torch.is_inference_mode_enabled() or _caches_in_inference_mode() else ():
            _put_in_eagers_values(group, seen)
    return seen


def share_cached_casts(graph: Graph) -> Callable[[Compiled], Compiled]:
    """Call this before the backend edits the graph. It gives a function that wraps what the backend has made."""
    groups = collections.defaultdict(list)
    for leaf in cast_leaves(graph):
        groups[leaf.is_written_first, leaf.device, leaf.dtype].append(leaf)
    before = [group for group in groups.values() if not group[0].is_written_first]
    after = [group for group in groups.values() if group[0].is_written_first]

    def run(compiled: Compiled, *inputs: Tensor) -> object:
        results = compiled(*_as_eager_sees(before, inputs))
        _as_eager_sees(after, inputs)  # What the graph itself writes before it casts shows only now.
        return results

    return lambda compiled: functools.partial(run, compiled) if groups else compiled
