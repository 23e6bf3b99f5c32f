"""Has a compiled backward pass keep each instance among its inputs as eager autograd keeps it.

That decides what hooks on saved tensors are given, which memory offloading frees, and whether backward reads data
that is assigned between the two passes. Autograd keeps the object, a view of its present memory, or both.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo.output_graph import OutputGraph
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph

from dynamo_subclass_fix.torch_api.autograd import has_saved_tensor_hooks, is_autograd_compiled, keeps_graph
from dynamo_subclass_fix.torch_api.frames import without_dispatch_modes
from dynamo_subclass_fix.torch_api.memory import span_of, storage_address, written_memory
from dynamo_subclass_fix.torch_api.tensors import has_history, leaves_of, plain_leaf, storages_of
from dynamo_subclass_fix.tracing.backward.assumptions import before_backward, changed
from dynamo_subclass_fix.tracing.backward.saved import (
    PACKED,
    USED_BY_BACKWARDS,
    SavedTensors,
    counted_writes_reach,
    ends_with_history,
    inputs_unused_by_backward,
    saved_for_results,
    saves_on_the_way_to,
)
from dynamo_subclass_fix.tracing.backward.witnesses import Witness
from dynamo_subclass_fix.tracing.boundary.aliases import Aliases, alias_of
from dynamo_subclass_fix.tracing.boundary.unused import nodes_with_a_gradient
from dynamo_subclass_fix.tracing.classes import is_users_wrapper

_saved_tensors = vars(torch._C._FunctionBase)["saved_tensors"].__get__
_dtype, _requires_grad, _data = (vars(torch._C.TensorBase)[name].__get__ for name in ("dtype", "requires_grad", "data"))
_set_data = vars(torch._C.TensorBase)["data"].__set__
#: Gives the inputs of the running graph the versions that they have in eager.
SETTLE_VERSIONS: ContextVar[Callable[[], None] | None] = ContextVar("settle versions", default=None)


def _settle_versions() -> None:
    """Call this before anything notes a version for the backward pass."""
    if settle := SETTLE_VERSIONS.get():
        settle()


class _Use(NamedTuple):
    """What eager autograd does with one input."""

    keeps_object: bool
    keeps_view: bool
    #: Whether the backward pass of the graph's results is certain to read the object.
    is_read: bool
    #: Whether it has the input only through `.data`, and so lets a write between the passes go by.
    is_uncounted: bool = False
    #: Whether that pass reads the input's memory in any form.
    is_memory_read: bool = False


class _Call(NamedTuple):
    inputs: Sequence[Any]
    #: For each backward pass, the instances that eager's would read and that it has not kept, and if it has a view.
    unkept: list[tuple[Any, list[tuple[Tensor, bool]]]]


class _View(NamedTuple):
    """Where a tensor lies within an instance, which may have other memory by the time that it is read."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int | torch.SymInt
    whole: object

    @staticmethod
    def of(part: Tensor, whole: Tensor) -> _View | None:
        """None if the part is all of the whole."""
        offset, layout = Tensor.storage_offset(part) - Tensor.storage_offset(whole), _layout(whole)
        return None if not offset and _layout(part) == layout else _View(*_layout(part), offset, layout)

    def within(self, whole: Tensor) -> Tensor:
        if _layout(whole) != self.whole:
            raise RuntimeError(f"dynamo_subclass_fix: {changed('the shape of a saved weight')}.")
        return whole.as_strided(self.size, self.stride, whole.storage_offset() + self.offset)


def _layout(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(Tensor.size(tensor)), Tensor.stride(tensor)


def _copy_of(tensor: Tensor) -> Tensor:
    """The compiled pass relies on its strides, also where they have gaps."""
    return tensor.as_strided((tensor.numel() and span_of(tensor),), (1,)).clone().as_strided(*_layout(tensor))


def _memory(tensor: Tensor) -> object:
    is_dense = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and torch._C._has_storage(tensor)
    return (storage_address(tensor), _dtype(tensor)) if is_dense else None


def _use_of(fake: Tensor, saved: SavedTensors, read: set[int], memory: set[int]) -> _Use:
    keeps_object, keeps_view = saved.holds(fake), saved.holds_a_view_of(fake)
    is_uncounted = keeps_view and not keeps_object and not counted_writes_reach(fake, saved.in_memory_of(fake))
    return _Use(
        keeps_object, keeps_view, id(fake) in read, is_uncounted, keeps_view and bool(storages_of(fake) & memory)
    )


class Keeping:
    """For one graph. A place counts its inputs, and an index the tensors that AOTAutograd saves."""

    def __init__(
        self,
        output: OutputGraph,
        graph: Graph,
        places: Collection[int],
        likenesses: Collection[int],
        reassigned: Collection[int],
    ) -> None:
        fakes = [node.meta["example_value"] for node in graph.nodes if node.op == "placeholder"]
        saved, used = SavedTensors.of(output), set(USED_BY_BACKWARDS.of(output))
        memory = saved.memory_saved_by(nodes_with_a_gradient(graph))
        packed = {key for key, fake in (PACKED.peek(output) or {}).items() if storages_of(fake) & memory}
        read, written = saved_for_results(graph) | used | packed, written_memory(graph)
        self._uses = {place: _use_of(fakes[place], saved, read, memory) for place in places if place not in reassigned}
        for place, fake in enumerate(fakes):  # The compiler may save a view of a plain leaf that eager saves whole.
            is_plain = place not in self._uses and type(fake) is FakeTensor
            is_plain_leaf = is_plain and (not has_history(fake) or storages_of(fake) & written)  # or was, until a write
            if is_plain_leaf and place not in reassigned and saved.holds(fake) and not saved.holds_a_view_of(fake):
                self._uses[place] = _Use(keeps_object=True, keeps_view=False, is_read=id(fake) in read)
        # Inductor's own rewrites may lose a node's mark, and compute from an input what eager has saved.
        self._unused_by_eager = set(inputs_unused_by_backward(output, graph)) - set(likenesses)
        self._uses.update(dict.fromkeys(self._unused_by_eager, _Use(False, False, False)))
        self._read_through_views = [place for place, use in self._uses.items() if use.is_memory_read]
        # A wrapper's `__torch_function__` runs above autograd, which may then save only some of the inner tensors.
        self._leaves = {
            place: [at for at, leaf in enumerate(leaves_of(fake)) if storages_of(leaf) & memory]
            for place, fake in enumerate(fakes)
            if is_users_wrapper(type(fake))
        }
        self._likenesses, self._running = likenesses, threading.local()
        self._places_by_index: dict[type, dict[int, int]] = {}
        self._unsaved: dict[type, list[tuple[int, list[int]]]] = {}
        self._saves = 0
        # Eager passes a second time through steps that have saved nothing, not even a number.
        self._may_repeat = not all(map(saves_on_the_way_to, ends_with_history(graph, written)))

    def around(self, compiled: Callable[..., object], functions: Sequence[Any]) -> Callable[..., object]:
        for function in functions:
            function._backward_cls.save_for_backward = lambda ctx, *tensors: self._save(ctx, list(tensors))
            function._backward_cls.saved_tensors = property(torch._dynamo.disable(self._load))  # Dynamo may be looking.

        def run(*inputs: object) -> object:
            outer, call = getattr(self._running, "call", None), _Call(inputs, [])
            self._running.call = call
            try:
                results = compiled(*inputs)
            finally:
                self._running.call = outer
            _settle_versions()
            with torch._C.DisableTorchFunction():  # Only now has the graph made all its own writes.
                for ctx, instances in call.unkept:
                    ctx._witnesses = [Witness(tensor, is_saved, ctx._is_hooked) for tensor, is_saved in instances]
            return results

        return run

    def _save(self, ctx: Any, saved: list[Tensor]) -> None:
        call = getattr(self._running, "call", None)
        ctx._instances, ctx._witnesses = [], []
        self._saves += 1
        _settle_versions()
        # Compiled autograd takes the saved tensors past `saved_tensors`, and would fire their overrides.
        if call is not None and not is_autograd_compiled():
            with torch._C.DisableTorchFunction():
                self._exchange(ctx, saved, call)
        ctx._may_repeat = not saved and self._may_repeat
        torch.autograd.function.FunctionCtx.save_for_backward(ctx, *saved)

    def _exchange(self, ctx: Any, saved: list[Tensor], call: _Call) -> None:
        """AOTAutograd detaches what it saves, so an input is known by its memory and not by its identity."""
        inputs = call.inputs
        if type(ctx) not in self._places_by_index:
            self._places_by_index[type(ctx)] = self._places_of(saved, inputs)
        is_hooked, objects = has_saved_tensor_hooks(), set()
        for index, place in self._places_by_index[type(ctx)].items():
            use, instance, tensor = self._uses[place], inputs[place], saved[index]
            if tensor is not instance and _memory(tensor) != _memory(instance):
                continue
            is_only_object = use.keeps_object and not use.keeps_view
            if place in self._unused_by_eager:
                saved[index] = _copy_of(plain_leaf(tensor).detach())
            elif is_only_object or (is_hooked and use.keeps_object) or place in self._likenesses:
                view = None if tensor is instance else _View.of(tensor, instance)
                if view is None or (is_only_object and _lies_within(tensor, instance)):
                    objects.add(place)
                    if tensor is not instance:
                        saved[index] = instance
                        ctx._instances.append((index, place in self._likenesses, view))
            elif use.is_uncounted:
                saved[index] = plain_leaf(_data(tensor)).requires_grad_(_requires_grad(tensor))
            elif tensor is instance:
                saved[index] = plain_leaf(tensor)
        unkept = [place for place, use in self._uses.items() if use.is_read and place not in objects]
        viewed = set(self._places_by_index[type(ctx)].values())
        if lost := [place for place in self._read_through_views if place not in viewed and place not in unkept]:
            kept = {_memory(inputs[place]) for place in viewed}  # Inputs may share their memory.
            unkept += [place for place in lost if _memory(inputs[place]) not in kept]
        watched = [(inputs[place], place in viewed) for place in unkept]
        watched += [(leaf, False) for leaf in self._unsaved_leaves(type(ctx), inputs, saved)]
        watched = [(each, is_saved) for each, is_saved in watched if not Tensor.is_inference(each)]
        if is_hooked:  # Only the hooks know whether eager's backward pass would see a later write.
            watched = [(each, is_saved) for each, is_saved in watched if not is_saved]
            only_viewed = {id(inputs[place]) for place in unkept if not self._uses[place].keeps_object}
            saved += [plain_leaf(each) if id(each) in only_viewed else each for each, _ in watched]
        call.unkept.append((ctx, watched))
        ctx._is_hooked, ctx._count = is_hooked, len(saved) - is_hooked * len(watched)

    def _places_of(self, saved: list[Tensor], inputs: Sequence[Any]) -> dict[int, int]:
        """Of inputs that share memory, one that eager keeps and that has the very same layout is preferred."""
        sharers = defaultdict(list)
        for place in self._uses:
            sharers[_memory(inputs[place])].append(place)

        def fitness(tensor: Tensor, place: int) -> tuple[bool, _Use, int]:
            use = self._uses[place]
            return use.keeps_object and _memory(tensor) is not None and not _View.of(tensor, inputs[place]), use, place

        return {
            index: max(places, key=functools.partial(fitness, tensor))
            for index, tensor in enumerate(saved)
            if tensor is not None and (places := sharers.get(_memory(tensor)))
        }

    def _unsaved_leaves(self, kind: type, inputs: Sequence[Any], saved: list[Tensor]) -> list[Tensor]:
        """Eager saves these within their wrappers, and this pass at most what was computed from them."""
        if kind not in self._unsaved:
            kept = {None, *(_memory(tensor) for tensor in saved if tensor is not None)}
            found = {place: list(leaves_of(inputs[place])) for place, wanted in self._leaves.items() if wanted}
            lost = {
                place: [at for at in self._leaves[place] if _memory(found[place][at]) not in kept] for place in found
            }
            self._unsaved[kind] = [each for each in lost.items() if each[1]]
        held = ((list(leaves_of(inputs[place])), wanted) for place, wanted in self._unsaved[kind])
        return [leaves[at] for leaves, wanted in held for at in wanted]

    def _load(self, ctx: Any) -> tuple[Tensor, ...]:
        saves, saved = self._saves, [] if getattr(ctx, "_may_repeat", False) else _unpack(ctx)
        # Under a dispatch mode, such as one that counts operations, torch 2.4 cannot make an alias.
        with torch._C.DisableTorchFunction(), without_dispatch_modes():
            if getattr(ctx, "_is_hooked", False):
                _keep_hooks_of_leaves(ctx, saved)
                saved, unpacked = saved[: ctx._count], saved[ctx._count :]
                # A checkpoint has just run the graph again, on the present values.
                for witness, tensor in zip(ctx._witnesses, unpacked) if saves == self._saves else ():
                    witness.check_unpacked(tensor)
            else:
                for witness in getattr(ctx, "_witnesses", ()):
                    witness.check()
            if not keeps_graph():
                ctx._witnesses = []
            for index, is_likeness, view in getattr(ctx, "_instances", ()):
                alias = alias_of(saved[index], is_likeness)
                saved[index] = alias if view is None else view.within(alias)
        return tuple(saved)


def _unpack(ctx: Any) -> list[Tensor]:
    try:
        return list(_saved_tensors(ctx))
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        # Eager may not have saved it: its backward may fetch it from an attribute, or need only a result.
        advice = "Write to it after the backward pass, or keep its use under `torch.compiler.disable`"
        raise RuntimeError(
            f"dynamo_subclass_fix: the compiled backward pass has saved a tensor. {advice}: {error}"
        ) from None


def _keep_hooks_of_leaves(ctx: Any, saved: list[Tensor]) -> None:
    """Saved-tensor hooks give a leaf back as another object. In older releases, its end clears the leaf's own hooks."""
    nodes = [node for node, _ in ctx.next_functions if node is not None]
    nodes += [behind for node in nodes for behind, _ in node.next_functions]  # An instance may be given as an alias.
    leaves = [node.variable for node in nodes if hasattr(node, "variable")]
    if hooked := [leaf for leaf in leaves if leaf._backward_hooks]:
        saved[:] = [plain_leaf(each) if each is not None and _memory(each) and each.is_leaf else each for each in saved]
        for leaf in hooked:
            leaf._backward_hooks = leaf._backward_hooks


def call_with_following(aliases: Aliases, places: Collection[int], run: Callable[..., Any], *inputs: Tensor) -> object:
    """For a graph that is not compiled, whose own steps save the aliases. They get the data that backward must read."""
    given = aliases.of(inputs)
    pairs = [(weakref.ref(given[place]), weakref.ref(inputs[place])) for place in places]
    results = run(*given)

    def follow(_: object) -> None:
        with torch._C.DisableTorchFunction():
            for alias, instance in ((first(), second()) for first, second in pairs):
                if alias is not None and instance is not None and not Tensor.is_set_to(alias, instance):
                    _set_data(alias, plain_leaf(instance))

    before_backward(results, follow)
    return results


def _lies_within(part: Tensor, whole: Tensor) -> bool:
    """For two tensors in one storage. The part may have been taken from another input."""
    (start, end, dimensions), (first, last, whole_dimensions) = _span(part), _span(whole)
    has_no_gaps = last - first == Tensor.numel(whole) and all(stride for stride, _ in whole_dimensions)
    return (has_no_gaps and first <= start and end <= last) or (start, dimensions) == (first, whole_dimensions)


def _span(tensor: Tensor) -> tuple[int, int, list[tuple[int, int]]]:
    """Where its elements start and end, and the stride and size of each dimension in the order of memory."""
    start, dimensions = int(Tensor.storage_offset(tensor)), sorted(zip(Tensor.stride(tensor), Tensor.size(tensor)))
    return start, start + span_of(tensor), dimensions
