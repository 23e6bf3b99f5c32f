"""Autocast casts a trained leaf once in its outermost block, and goes on using that copy. A compiled graph casts anew.

Sharing eager's copies costs a second cast and its memory. So a graph shares them in its first block, and for as long as
its leaves change within blocks. Otherwise it only makes sure that sharing would have made no difference.
"""

from __future__ import annotations

import collections
import contextlib
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, GraphModule, Node
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from dynamo_subclass_fix.torch_api.autograd import nodes_within
from dynamo_subclass_fix.torch_api.compilation import Compiled
from dynamo_subclass_fix.torch_api.frames import count_dispatch_modes
from dynamo_subclass_fix.torch_api.operators import autocast_depth, has_autocast_rule
from dynamo_subclass_fix.torch_api.targets import called_name, memory_written_by
from dynamo_subclass_fix.torch_api.tensors import bytes_of, is_trained_leaf, memory_of, storages_of, tensors_of
from dynamo_subclass_fix.tracing.mentions import names_used

_version = vars(torch._C.TensorBase)["_version"].__get__
_REMEDY = "End the block before that, or give it `cache_enabled=False`"


def _casts_by(node: Node) -> dict[Node, torch.dtype]:
    """The operands that autocast may have cast and kept."""
    lower = [fake for fake in tensors_of(node) if fake.dtype in (torch.float16, torch.bfloat16)]
    leaves = [each for each in node.all_input_nodes if lower and _is_kept_if_cast(each.meta.get("example_value"))]
    if leaves and (_is_autocast(called_name(node), lower[0]) or _may_pass_on_to_autocast(node, lower[0])):
        return dict.fromkeys(leaves, lower[0].dtype)
    return {}


def _is_kept_if_cast(fake: object) -> bool:
    return type(fake) is FakeTensor and fake.dtype is torch.float32 and is_trained_leaf(fake) and not fake._is_view()


def _is_autocast(name: str, result: Tensor) -> bool:
    return has_autocast_rule("matmul" if name.endswith(("matmul", "matmul__")) else name, result.device)


def _may_pass_on_to_autocast(node: Node, result: Tensor) -> bool:
    """Whether it consists of other steps, which may be given the leaf itself."""
    if isinstance(node.target, types.FunctionType):
        return any(_is_autocast(name, result) for name in names_used(node.target))
    return node.op == "call_module" or called_name(node).endswith(("_cell", "multi_dot"))


def _only_casts(node: Node) -> bool:
    return bool(_casts_by(node)) and _is_autocast(called_name(node), tensors_of(node)[0])


def outdates_a_cast(graph: Graph) -> bool:
    """Whether it writes to a leaf between two uses."""
    cast: set[int] = set()
    outdated: set[int] = set()
    for node in graph.nodes if memory_written_by(graph.nodes) else ():
        outdated |= cast & memory_written_by([node])
        memory = memory_of(*_casts_by(node))
        if memory & outdated:
            return True
        cast |= memory
    return False


class _Leaf(NamedTuple):
    place: int
    dtype: torch.dtype
    #: Whether the graph needs nothing of it but the cast.
    is_only_cast: bool


def _leaves_of(module: GraphModule) -> Iterator[_Leaf]:
    nodes = nodes_within(module.graph)
    dtypes = {memory: dtype for node in nodes for each, dtype in _casts_by(node).items() for memory in memory_of(each)}
    for place, node in enumerate(each for each in module.graph.nodes if dtypes and each.op == "placeholder"):
        if _is_kept_if_cast(fake := node.meta.get("example_value")):
            is_only_cast = all(map(_only_casts, filter(tensors_of, node.users)))
            yield from (_Leaf(place, dtypes[memory], is_only_cast) for memory in storages_of(fake) & dtypes.keys())


class _TakeOperand(TorchDispatchMode):
    operand: Tensor

    def __torch_dispatch__(self, operator: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if operator is not torch.ops.aten.addmm.default:
            return operator(*args, **(kwargs or {}))
        self.operand = args[0]
        return args[1].clone()


def _eagers_cast(leaf: Tensor, dtype: torch.dtype) -> Tensor:
    """The cache shows itself only in an operator's operands. This call saves none for autograd, and is cut short."""
    nothing = Tensor.new_empty(leaf, 0, 0, dtype=dtype)
    with torch.autocast(nothing.device.type, dtype), _TakeOperand() as mode:
        torch.addmm(leaf, nothing, nothing)
    return mode.operand


class _Sighting(NamedTuple):
    """A leaf at its first use in a block."""

    leaf: Tensor
    version: int
    #: It shows a write through `.data`. None if the cast is in eager's cache.
    norm: Tensor | None


class _Block:
    """An outermost `autocast`. It ends when the cache lets go of the cast of a marker."""

    def __init__(self) -> None:
        self.is_open = True
        self.sightings: dict[int, _Sighting] = {}
        #: The graphs that have run in it, and whether each has met an outdated cast.
        self.graphs: dict[_CastingGraph, bool] = {}
        with torch.inference_mode(False):
            marker = torch.zeros(1, dtype=torch.float32, device="cpu", requires_grad=True)
            weakref.finalize(_eagers_cast(marker, torch.bfloat16).untyped_storage(), self._end).atexit = False

    def _end(self) -> None:
        with torch._C.DisableTorchFunction():
            is_written = any(_version(each.leaf) != each.version for each in self.sightings.values())
        for graph, was_outdated in self.graphs.items():
            graph.shares_casts = is_written or was_outdated
        self.is_open, self.sightings, self.graphs = False, {}, {}

    def is_shared(self, leaf: Tensor, by_default: bool) -> bool:
        sighting = self.sightings.get(id(leaf))
        return by_default if sighting is None else sighting.norm is None

    def expect_unchanged(self, leaves: list[Tensor]) -> None:
        pairs = collections.defaultdict(list)
        with torch.no_grad():
            for leaf, norm in zip(leaves, torch._foreach_norm(leaves)):
                first = self.sightings.setdefault(id(leaf), _Sighting(leaf, _version(leaf), norm))
                if first.version != _version(leaf):
                    _refuse("has changed since its first use in this block")
                if first.norm is not norm:
                    pairs[norm.device].append((first.norm, norm))
        # A comparison waits for the device, so there is one for all.
        if not all(torch.equal(*(bytes_of(torch.stack(side)) for side in zip(*some))) for some in pairs.values()):
            _refuse("has changed since its first use in this block")


def _refuse(happened: str) -> NoReturn:
    raise RuntimeError(
        f"dynamo_subclass_fix: a weight {happened}. Eager would go on using the copy that `autocast` made of its old "
        f"values, which the compiled code cannot. {_REMEDY}."
    )


_current = threading.local()


class _CastingGraph:
    def __init__(self, leaves: list[_Leaf]) -> None:
        self._leaves, self.shares_casts = leaves, True

    def as_eager_sees(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if (block := getattr(_current, "block", None)) is None or not block.is_open:
            block = _current.block = _Block()
        block.graphs.setdefault(self, False)
        seen, unshared = list(inputs), []
        for place, dtype, is_only_cast in self._leaves:
            if Tensor.is_inference(leaf := inputs[place]):
                continue
            if not block.is_shared(leaf, self.shares_casts):
                unshared.append(leaf)
                continue
            block.sightings.setdefault(id(leaf), _Sighting(leaf, _version(leaf), None))
            alias = Tensor._make_subclass(Tensor, leaf)
            with torch.enable_grad():  # Older releases would keep a cast without a history, and lose the gradient.
                cast = _eagers_cast(leaf, dtype)
                if torch.equal(bytes_of(cast), bytes_of(alias.to(dtype))):
                    continue
                if not is_only_cast:
                    _refuse("that has changed within this block is used both cast and as it is, or in a subgraph")
                seen[place], block.graphs[self] = alias.new_empty_strided(alias.shape, alias.stride()).copy_(cast), True
            warnings.warn(
                "dynamo_subclass_fix: a weight has changed within an `autocast` block, which goes on using its old "
                f"values, as in eager. {_REMEDY}.",
                stacklevel=1,
            )
        if unshared:
            block.expect_unchanged(unshared)
        return seen


def share_cached_casts(module: GraphModule) -> Callable[[Compiled], Compiled]:
    """Call this before the backend edits the graph. It gives a function that wraps what the backend has made."""
    if not (leaves := list(_leaves_of(module))):
        return lambda compiled: compiled
    graph = _CastingGraph(leaves)

    def wrap(compiled: Compiled) -> Compiled:
        def run(*inputs: Tensor) -> object:
            if not (autocast_depth() and torch.is_autocast_cache_enabled()):
                return compiled(*inputs)
            modes = _disable_current_modes() if count_dispatch_modes() else contextlib.nullcontext()
            with torch._C.DisableTorchFunction(), modes:
                seen = graph.as_eager_sees(inputs)
            return compiled(*seen)

        return run

    return wrap
