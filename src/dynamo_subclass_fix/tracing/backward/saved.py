"""Which of the graph's tensors eager autograd keeps for the backward pass, as their fakes show it."""

from __future__ import annotations

import contextlib
import functools
import types
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.output_graph import OutputGraph
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node

from dynamo_subclass_fix.torch_api.autograd import has_saved_tensor_hooks
from dynamo_subclass_fix.torch_api.compilation import Note
from dynamo_subclass_fix.torch_api.guards import guard_with
from dynamo_subclass_fix.torch_api.targets import targets_of
from dynamo_subclass_fix.torch_api.tensors import (
    has_history,
    is_flattenable,
    memory_of,
    storages_of,
    tensor_property,
    tensors_of,
)
from dynamo_subclass_fix.torch_api.trackers import Translator
from dynamo_subclass_fix.tracing.boundary.aliases import is_custom_operator
from dynamo_subclass_fix.tracing.classes import is_torch_code


class SavedTensors:
    """Made when the graph is complete. A position counts the nodes of the graph."""

    def __init__(self, output: OutputGraph) -> None:
        self.positions = {node: position for position, node in enumerate(output.root_tracer.graph.nodes)}
        self._objects = dict(PACKED.peek(output) or {})
        self._storages: dict[int, int] = {}
        self._objects_in: dict[int, set[int]] = defaultdict(set)
        self._memory_by_node: dict[Node, set[int]] = defaultdict(set)
        seen: set[object] = {None}
        packed = {_place_of(fake): fake for fake in self._objects.values()}
        # An input that is written has the history of that write, which belongs to the node that makes it.
        for node, position in sorted(self.positions.items(), key=lambda item: item[0].op == "placeholder"):
            for held in (*_maybe_saved_by(node), *_saved_by(node, seen)):
                fake = packed.get(_place_of(held), held) if packed and id(held) not in self._objects else held
                self._objects[id(fake)] = fake
                for storage in _memory_behind(fake):
                    self._storages.setdefault(storage, position)
                    self._objects_in[storage].add(id(fake))
                    self._memory_by_node[node].add(storage)

    @staticmethod
    def of(output: OutputGraph) -> SavedTensors:
        if (saved := _SAVED.peek(output)) is None:
            _SAVED.set(output, saved := SavedTensors(output))
        return saved

    def holds(self, fake: Tensor) -> bool:
        """Whether this very object is saved, so that backward would read whatever `.data` it has by then."""
        return id(fake) in self._objects

    def holds_a_view_of(self, fake: Tensor) -> bool:
        return any(self._objects_in[storage] - {id(fake)} for storage in storages_of(fake))

    def in_memory_of(self, fake: Tensor) -> list[Tensor]:
        return [self._objects[key] for storage in storages_of(fake) for key in self._objects_in[storage]]

    def memory_saved_by(self, nodes: Iterable[Node]) -> set[int]:
        return set().union(*(self._memory_by_node.get(node, ()) for node in nodes))

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._objects.values())

    def first_to_save(self, fake: Tensor) -> int | None:
        """The position of the first node that saves any part of this tensor's memory."""
        return min(
            (self._storages[storage] for storage in storages_of(fake) if storage in self._storages), default=None
        )


#: By id, the fakes that were saved under hooks. Autograd gives each back as another object.
PACKED: Note[dict[int, Tensor]] = Note("packed", dict)
#: By id, the fakes from outside that an `autograd.Function`'s backward uses, saved or not, or that a checkpoint takes.
USED_BY_BACKWARDS: Note[dict[int, Tensor]] = Note("used by backwards", dict)
_SAVED: Note[SavedTensors | None] = Note("saved tensors", lambda: None)


def _place_of(fake: Tensor) -> object:
    with torch._C.DisableTorchFunction():
        is_strided = fake.layout is torch.strided
        return frozenset(storages_of(fake)), str(
            (fake.shape, fake.stride(), fake.storage_offset())
        ) if is_strided else id(fake)


def _memory_behind(fake: Tensor) -> set[int]:
    """A handler may answer with a lazy view, which has no flatten protocol and holds its base as an attribute."""
    held = () if type(fake) is FakeTensor or is_flattenable(fake) else vars(fake).values()
    return storages_of(fake).union(*(storages_of(each) for each in held if isinstance(each, Tensor)))


def runs_under_hooks(tx: Translator) -> bool:
    """Whether saved tensors have hooks. If they have none, that is guarded on."""
    return has_saved_tensor_hooks() or are_hooks_set(tx)


_GUARDS_HOOKS = Note("guards hooks", bool)


def are_hooks_set(tx: Translator) -> bool:
    """Whether saved tensors have hooks. Either answer is guarded on."""
    is_hooked = has_saved_tensor_hooks()
    if not _GUARDS_HOOKS.peek(tx.output):
        _GUARDS_HOOKS.set(tx.output, True)
        guard_with(
            tx.import_source("builtins"),
            lambda _: has_saved_tensor_hooks() == is_hooked,
            lambda _: f"saved tensors have {'' if is_hooked else 'no '}hooks",
        )
    return is_hooked


def saved_for_results(graph: torch.fx.Graph) -> set[int]:
    """The ids of the fakes that are certainly saved on the way to what a finished graph returns."""
    nodes, seen = list(graph.nodes), {None}
    ends = [*(node for node in nodes if node.op == "placeholder"), *nodes[-1].all_input_nodes]
    return {id(fake) for node in ends for fake in _saved_by(node, seen)}


def inputs_unused_by_backward(output: OutputGraph, graph: torch.fx.Graph) -> Iterator[int]:
    """The places of the inputs without a history whose memory eager's backward pass is certain not to read."""
    saved, inputs = SavedTensors.of(output), [node for node in graph.nodes if node.op == "placeholder"]
    read = memory_of(*(each for node in filter(_may_hold_operands, graph.nodes) for each in node.all_input_nodes))
    read = read.union(*map(storages_of, USED_BY_BACKWARDS.of(output).values()))
    for place, fake in enumerate(node.meta["example_value"] for node in inputs):
        is_dense = type(fake) is FakeTensor and fake.layout is torch.strided
        if is_dense and not (has_history(fake) or storages_of(fake) & read) and saved.first_to_save(fake) is None:
            yield place


def _may_hold_operands(node: Node) -> bool:
    """The program's own code may keep them as attributes of a `ctx`, where autograd does not show them."""
    is_own = isinstance(node.target, types.FunctionType) and not is_torch_code(node.target)
    has_wrapper = any(type(fake) is not FakeTensor for fake in tensors_of(*node.all_input_nodes))
    return (is_own or has_wrapper or is_custom_operator(node.target)) and any(map(has_history, tensors_of(node)))


def ends_with_history(graph: torch.fx.Graph, written: set[int]) -> list[Node]:
    """The results and the written inputs at which a backward pass may enter a finished graph."""
    nodes = list(graph.nodes)
    inputs = (n for n in nodes if n.op == "placeholder" and any(storages_of(fake) & written for fake in tensors_of(n)))
    return [node for node in (*inputs, *nodes[-1].all_input_nodes) if any(map(has_history, tensors_of(node)))]


def saves_on_the_way_to(node: Node) -> bool:
    return any(True for _ in _saved_by(node, {None}))


def saves_after(nodes: list[Node]) -> bool:
    """Whether a step that depends on one of these may save a tensor."""
    seen: set[object] = {None}
    later: set[Node] = set()
    for node in nodes:
        list(_saved_by(node, seen))  # What leads up to it does not count.
        waiting = list(node.users)
        while waiting:
            if (step := waiting.pop()) not in later:
                if _maybe_saved_by(step) or list(_saved_by(step, seen)):
                    return True
                later.add(step)
                waiting += step.users
    return False


def counted_writes_reach(fake: Tensor, saved: Iterable[Tensor]) -> bool:
    """Whether any of these shares its version with the fake, which one that is taken through `.data` does not."""
    others = [each for each in saved if not each.is_inference()]
    before = [each._version for each in others]
    with torch.autograd._unsafe_preserve_version_counter(fake):
        torch.autograd.graph.increment_version(fake)
        return [each._version for each in others] != before


def _maybe_saved_by(node: Node) -> list[Tensor]:
    """The fake results of a module or a higher-order operator have no true history, so any argument may be saved."""
    is_opaque = node.op == "call_module" or isinstance(node.target, torch._ops.HigherOrderOperator)
    if not is_opaque and (targets := targets_of(node)) and any(map(_hides_its_last_step, tensors_of(*targets))):
        return tensors_of(*(each for each in node.all_input_nodes if each not in targets))
    may_record = is_opaque and (torch.is_grad_enabled() or any(tensor.requires_grad for tensor in tensors_of(node)))
    return tensors_of(*node.all_input_nodes) if may_record else []


def _hides_its_last_step(fake: Tensor) -> bool:
    """Autograd wraps a write to a view in `CopySlices`, which does not show what it has saved."""
    return fake.requires_grad and tensor_property(fake, "_base") is not None


def has_overwritten_a_save(graph: torch.fx.Graph) -> bool:
    """Whether eager's backward pass from what a finished graph returns would raise for that reason."""
    seen: set[object] = {None}
    for step in (step for node in list(graph.nodes)[-1].all_input_nodes for step in _steps_to(node, seen)):
        try:
            for name in _saved_names(step.__class__):
                getattr(step, name)
        except RuntimeError as error:
            if "modified by an inplace operation" in str(error):
                return True
    return False


def _saved_by(node: Node, seen: set[Any]) -> Iterator[Tensor]:
    return (held for step in _steps_to(node, seen) for held in _held_by(step))


def _steps_to(node: Node, seen: set[Any]) -> Iterator[Any]:
    waiting: list[Any] = []
    for result in (tensor for tensor in tensors_of(node) if tensor.requires_grad):
        with contextlib.suppress(RuntimeError):  # Some views cannot say, once their base has changed in place.
            waiting.append(tensor_property(result, "grad_fn"))
    while waiting:
        step = waiting.pop()
        if step not in seen:
            seen.add(step)
            waiting += [earlier for earlier, _ in step.next_functions]
            yield step


def _held_by(step: Any) -> Iterator[Tensor]:
    names = _saved_names(step.__class__)
    if getattr(step, "_saved_training", False):  # Such a batch norm never reads its statistics again.
        names = [name for name in names if not name.startswith("_saved_running_")]
    for name in names:
        with contextlib.suppress(RuntimeError):  # It has changed in place, which eager's backward refuses too.
            held = getattr(step, name)
            yield from (part for part in (held if isinstance(held, tuple) else [held]) if isinstance(part, Tensor))


@functools.lru_cache(maxsize=256)
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_saved_") or name == "saved_tensors"]
