"""Autocast casts a trained leaf once in its outermost block, and goes on using that copy. A compiled graph casts anew.

Sharing eager's copies costs a second cast and its memory. So a graph shares them in its first block, and for as long as
that proves to matter. Otherwise it only makes sure that its leaves stay as they were at their first use.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx import Graph
from torch.utils._python_dispatch import _disable_current_modes

from dynamo_subclass_fix.torch_api.compilation import Compiled
from dynamo_subclass_fix.torch_api.frames import count_dispatch_modes
from dynamo_subclass_fix.torch_api.modes import OwnThreadsMode
from dynamo_subclass_fix.torch_api.operators import active_autocasts, autocast_depth
from dynamo_subclass_fix.torch_api.tensors import bytes_of
from dynamo_subclass_fix.tracing.boundary.cast_leaves import CastLeaf, cast_leaves

_REMEDY = "End the block before that, or give it `cache_enabled=False`"
_SAMPLES = 16


class _EagersCast(OwnThreadsMode):
    """The cache shows itself only in an operator's operands. This call saves none for autograd, and is cut short."""

    cast: Tensor

    def __init__(self, leaf: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.was_cached, nothing = True, Tensor.new_empty(leaf, 0, 0, dtype=dtype)
        torch.autocast_increment_nesting()  # The program may have turned autocast on without a block.
        try:
            # Without grad mode, older releases would keep a cast that has no history, and lose later gradients.
            with torch.enable_grad(), torch.autocast(nothing.device.type, dtype), self:
                torch.addmm(leaf, nothing, nothing)
        finally:
            torch.autocast_decrement_nesting()

    def __torch_dispatch__(self, operator: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if operator is torch.ops.aten.addmm.default:
            self.cast = args[0]
            return args[1].clone()
        self.was_cached = False
        return operator(*args, **(kwargs or {}))


def _marker() -> Tensor:
    with torch.inference_mode(False):
        return torch.zeros(1, dtype=torch.float32, device="cpu", requires_grad=True)


@functools.cache
def _caches_in_inference_mode() -> bool:
    """Ask this in that mode, within a block."""
    marker = _marker()
    return [_EagersCast(marker, torch.bfloat16).was_cached for _ in range(2)][-1]


def _version_of(leaf: Tensor) -> int:
    try:
        return vars(torch._C.TensorBase)["_version"].__get__(leaf)
    except RuntimeError:  # Its data was made in inference mode.
        return -1


def _has_values(leaf: Tensor) -> bool:
    """Sharding frees a weight's memory between uses."""
    return bool(Tensor.numel(leaf) and Tensor.untyped_storage(leaf).nbytes())


def _fingerprints(leaves: list[Tensor]) -> Tensor:
    """A row for each, with its norm and some of its values. A checksum would cost kernels of its own for each leaf."""
    with torch.no_grad():
        steps = ((Tensor.numel(leaf) - 1) // (_SAMPLES - 1) if Tensor.is_contiguous(leaf) else 0 for leaf in leaves)
        samples = torch.stack([Tensor.as_strided(leaf, (_SAMPLES,), (step,)) for leaf, step in zip(leaves, steps)])
        return torch.cat([samples, torch.stack(torch._foreach_norm(leaves))[:, None]], 1).view(torch.int32)


@dataclasses.dataclass
class _FirstUse:
    leaf: Tensor
    version: int
    fingerprint: Tensor
    #: Eager's copy, if it is shared.
    cast: Tensor | None = None
    #: Whether uncompiled code has made that copy, perhaps of other values.
    is_eagers: bool = False


class _Block:
    """An outermost `autocast`. It ends when the cache lets go of the cast of a marker."""

    def __init__(self) -> None:
        self.is_open = True
        self.uses: dict[int, _FirstUse] = {}
        #: The groups that have been used in it, and whether sharing has mattered to each.
        self.groups: dict[_Group, bool] = {}
        with torch.inference_mode(False):
            weakref.finalize(_EagersCast(_marker(), torch.bfloat16).cast.untyped_storage(), self._end).atexit = False

    def _end(self) -> None:
        """Older releases have one cache for all threads, so this may run while the block's own thread uses it."""
        uses, groups = list(self.uses.values()), self.groups.copy()
        self.is_open, self.uses, self.groups = False, {}, {}
        with torch._C.DisableTorchFunction():
            is_written = any(_version_of(use.leaf) != use.version for use in uses)
        for group, has_mattered in groups.items():
            group.shares_casts = is_written or has_mattered


_current = threading.local()


def _open_block() -> _Block:
    if (block := getattr(_current, "block", None)) is None or not block.is_open:
        block = _current.block = _Block()
    return block


class _Group:
    """Leaves of one graph on one device."""

    def __init__(self, leaves: list[CastLeaf]) -> None:
        self._leaves, self.shares_casts = leaves, True

    def put_in_eagers_values(self, inputs: list[Tensor]) -> None:
        if not (present := [about for about in self._leaves if _has_values(inputs[about.place])]):
            return
        block, leaves = _open_block(), [inputs[about.place] for about in present]
        known, groups, now = block.uses, block.groups, _fingerprints(leaves)
        groups.setdefault(self, False)
        new = [at for at, leaf in enumerate(leaves) if id(leaf) not in known]
        rows = now.unbind() if new else ()
        for at in new:
            known.setdefault(id(leaves[at]), self._first_use(leaves[at], present[at], rows[at]))
        uses, changes = [known[id(leaf)] for leaf in leaves], [False] * len(leaves)
        if len(new) < len(leaves):  # A comparison waits for the device, so there is one for all.
            changes = (torch.stack([use.fingerprint for use in uses]) != now).any(1).tolist()
        for use, about, is_changed in zip(uses, present, changes):
            if use.cast is None and is_changed:
                _refuse("has changed since its first use in this block")
            if use.cast is not None and (is_changed or use.is_eagers or _version_of(use.leaf) != use.version):
                groups[self] = True
                inputs[about.place] = _with_values_of(use.cast, use.leaf, about.is_only_cast)

    def _first_use(self, leaf: Tensor, about: CastLeaf, fingerprint: Tensor) -> _FirstUse:
        # The first leaf is always shared, to show whether uncompiled code has come before.
        if not self.shares_casts and about is not self._leaves[0]:
            return _FirstUse(leaf, _version_of(leaf), fingerprint)
        found = _EagersCast(leaf, about.dtype)
        self.shares_casts |= found.was_cached
        return _FirstUse(leaf, _version_of(leaf), fingerprint, found.cast, found.was_cached)


def _with_values_of(cast: Tensor, leaf: Tensor, is_only_cast: bool) -> Tensor:
    """The leaf, or a tensor that has the cast's values and passes its gradient on to the leaf."""
    alias = Tensor._make_subclass(Tensor, leaf)
    if cast.shape == alias.shape and torch.equal(bytes_of(cast), bytes_of(alias.to(cast.dtype))):
        return leaf
    if not is_only_cast or cast.shape != alias.shape:
        _refuse("has changed within this block, and is needed in another size, in full precision or in a subgraph")
    warnings.warn(
        "dynamo_subclass_fix: a weight has changed within an `autocast` block, which goes on using its old values, "
        f"as in eager. {_REMEDY}.",
        stacklevel=1,
    )
    with torch.enable_grad():
        return alias.new_empty_strided(alias.shape, alias.stride()).copy_(cast)


def _refuse(happened: str) -> NoReturn:
    raise RuntimeError(
        f"dynamo_subclass_fix: a weight {happened}. Eager would go on using the copy that `autocast` made of its old "
        f"values, which the compiled code cannot. {_REMEDY}."
    )


def _as_eager_sees(groups: list[_Group], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    if not (groups and (autocast_depth() or active_autocasts()) and torch.is_autocast_cache_enabled()):
        return inputs
    seen = list(inputs)
    with (
        torch._C.DisableTorchFunction(),
        _disable_current_modes() if count_dispatch_modes() else contextlib.nullcontext(),
    ):
        for group in groups if not torch.is_inference_mode_enabled() or _caches_in_inference_mode() else ():
            group.put_in_eagers_values(seen)
    return seen


def share_cached_casts(graph: Graph) -> Callable[[Compiled], Compiled]:
    """Call this before the backend edits the graph. It gives a function that wraps what the backend has made."""
    sorted_leaves = collections.defaultdict(list)
    for leaf in cast_leaves(graph):
        sorted_leaves[leaf.is_written_first, leaf.device].append(leaf)
    # What the graph itself writes before it casts shows only afterwards.
    before, after = (
        [_Group(some) for (key, _), some in sorted_leaves.items() if key is each] for each in (False, True)
    )

    def run(compiled: Compiled, *inputs: Tensor) -> object:
        results = compiled(*_as_eager_sees(before, inputs))
        _as_eager_sees(after, inputs)
        return results

    return lambda compiled: functools.partial(run, compiled) if sorted_leaves else compiled
