"""What happens when the operator runs on real tensors."""

from __future__ import annotations

import contextlib
import gc
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from dynamo_subclass_fix.opaque_ops import layout
from dynamo_subclass_fix.opaque_ops.declaration import Declaration, object_of
from dynamo_subclass_fix.opaque_ops.old_releases import COMPILES_MUTATING_OPERATORS
from dynamo_subclass_fix.opaque_ops.tickets import same_random_numbers
from dynamo_subclass_fix.opaque_ops.wrappers import Packing, pack, same_context
from dynamo_subclass_fix.torch_api.frames import never_a_root_frame, set_frame_callback
from dynamo_subclass_fix.torch_api.tensors import leaves_of, storages_of

#: A pure function's inputs are compared before and after this many runs, and then on runs 16, 32, 64...
_CHECKED_RUNS = 8
_AUTOGRAD_KEYS = (torch._C.DispatchKey.AutogradFunctionality, torch._C.DispatchKey.ADInplaceOrView)
_OTHER_STRIDES = (
    "it returned strides {} where `like` gives {}. The result is copied, so later code sees another layout than in "
    "eager. Correct `like`: `x.new_empty(x.shape)` is contiguous, whereas `torch.empty_like(x)` follows `x`."
)


#: The work of an operator, on its tensors and integers. Its `repr` must be the same in every process.
Body = Callable[[Sequence[Tensor], Sequence[int]], list[Tensor]]


class View(NamedTuple):
    size: slice
    stride: slice
    offset: slice

    def of(self, base: Tensor, integers: list[int]) -> Tensor:
        offset = base.storage_offset() + integers[self.offset][0]
        return base.as_strided(integers[self.size], integers[self.stride], offset)


class Input(NamedTuple):
    label: str
    is_written: bool
    stride: slice
    #: Where the operator is given an argument's base: the part of it that is the argument.
    view: View | None


class Output(NamedTuple):
    size: slice
    stride: slice
    dtype: torch.dtype
    device: torch.device


class Plan(NamedTuple):
    """All that is constant about a call. Each slice selects from the integers that the operator is given."""

    declaration: Declaration
    body: Body
    is_backward: bool
    inputs: list[Input]
    packings: list[Packing]
    #: Inputs that share memory, one of them written to; and where each starts.
    overlaps: list[tuple[tuple[int, ...], slice]]
    outputs: list[Output]
    result_packings: list[Packing]
    autocasts: tuple[tuple[str, torch.dtype], ...]
    #: Whether the call ends its results with a new world, and whether a ticket follows the inputs that it reads.
    has_world: bool
    has_ticket: bool
    #: Whether the function runs with gradients enabled. None leaves autograd as it is below an operator.
    grad_mode: bool | None
    #: Whether the graph goes on to write to a result or an argument, which makes it matter what they share.
    is_written_after: bool = False


class Execution:
    def __init__(self, plan: Plan) -> None:
        self.plan, self._declaration = plan, plan.declaration
        self._runs, self._warned_of_strides = 0, False
        #: The places that the function can reach, and on which the traced code has relied.
        self.shared: Sequence[Callable[[], Any]] = ()

    @never_a_root_frame
    def run(self, integers: list[int], reads: Sequence[Tensor], writes: Sequence[Tensor]) -> list[Tensor]:
        callback = set_frame_callback(None)
        try:
            with torch.no_grad():
                sources = iter(reads), iter(writes)
                given = [next(sources[entry.is_written]) for entry in self.plan.inputs]
                with same_random_numbers(next(sources[0]), given) if self.plan.has_ticket else contextlib.nullcontext():
                    results = self._run(given, integers)
                if self.plan.has_world:
                    results.insert(len(self.plan.outputs), torch.zeros(1, dtype=torch.uint8, device="cpu"))
                return results
        finally:
            set_frame_callback(callback)

    def _run(self, given: list[Tensor], integers: list[int]) -> list[Tensor]:
        plan = self.plan
        tensors = self._lay_out(given, integers)
        snapshots, shared = self._snapshots(tensors), [take() for take in self.shared]
        arguments = [entry.view.of(t, integers) if entry.view else t for entry, t in zip(plan.inputs, tensors)]
        with contextlib.ExitStack() as stack:
            for device_type, dtype in plan.autocasts:  # Compiled graphs run with autocast off.
                stack.enter_context(torch.autocast(device_type, dtype))
            if plan.grad_mode is not None and not torch.is_inference_mode_enabled():
                stack.enter_context(torch.set_grad_enabled(plan.grad_mode))
                for key in _AUTOGRAD_KEYS:  # They are off where a dispatch mode has passed the operator on.
                    stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
            returned = plan.body([pack(packing, arguments, integers) for packing in plan.packings], integers)
        for index, before in snapshots.items():
            if not torch.equal(layout.bits_of(tensors[index]), before):
                raise self._undeclared_mutation(plan.inputs[index].label)
        for place in filter(lambda place: place.is_changed(), shared):
            problem = f"it changed `{place.label}`, which the compiled code also uses, and a graph cannot follow that."
            raise RuntimeError(
                self._declaration.says(f"{problem} Use it outside, or pass it and name it in `mutates`.")
            )
        self._runs += 1

        results = self._conform(returned, tensors, integers)
        if plan.is_written_after:
            memory = [StorageWeakRef(leaf.untyped_storage()) for tensor in returned for leaf in leaves_of(tensor)]
            del returned
            self._check_is_freed(memory)
        for entry, original, tensor in zip(plan.inputs, given, tensors):
            if entry.is_written and not COMPILES_MUTATING_OPERATORS:
                is_whole = tensor.is_contiguous() and not plan.overlaps
                results.append(tensor if is_whole else tensor.new_empty(tensor.shape).copy_(tensor))
            elif entry.is_written and tensor.data_ptr() != original.data_ptr():
                original.copy_(tensor)
        return results

    def _check_is_freed(self, memory: list[StorageWeakRef]) -> None:
        """The graph has copies of the results. Eager would write to the originals, so nobody else may have those."""
        if not all(storage.expired() for storage in memory):
            gc.collect()
        if not all(storage.expired() for storage in memory):
            problem = (
                "it returned an argument or a tensor that it keeps, and the compiled code goes on to write to that."
            )
            raise RuntimeError(self._declaration.says(f"{problem} Return a clone."))

    def _lay_out(self, given: list[Tensor], integers: list[int]) -> list[Tensor]:
        strides = [integers[entry.stride] for entry in self.plan.inputs]
        placed: dict[int, Tensor] = {}
        for group, where in self.plan.overlaps:
            origins = {given[index].data_ptr() - start for index, start in zip(group, integers[where])}
            is_intact = len(origins) == 1 and all(layout.is_laid_out(given[index], strides[index]) for index in group)
            if not (is_intact and COMPILES_MUTATING_OPERATORS):
                members = [given[index] for index in group]
                placed.update(zip(group, layout.share_memory(members, integers[where], [strides[i] for i in group])))
        for index, entry in enumerate(self.plan.inputs):
            if index not in placed:
                must_copy = entry.is_written and not COMPILES_MUTATING_OPERATORS
                placed[index] = (layout.copy_of if must_copy else layout.with_strides)(given[index], strides[index])
        return [placed[index] for index in range(len(given))]

    def _snapshots(self, tensors: list[Tensor]) -> dict[int, Tensor]:
        """A write through a raw pointer leaves no trace but the contents."""
        number = self._runs + 1
        if self._declaration.pure and number > _CHECKED_RUNS and number & (number - 1):
            return {}
        if any(tensor.is_cuda for tensor in tensors) and torch.cuda.is_current_stream_capturing():
            return {}  # Comparing would synchronise, which ruins the capture.
        may_change = {index for group, _ in self.plan.overlaps for index in group}
        return {
            index: layout.bits_of(tensor)
            for index, (entry, tensor) in enumerate(zip(self.plan.inputs, tensors))
            if not (entry.is_written or index in may_change or tensor.is_meta)
        }

    def _undeclared_mutation(self, label: str) -> RuntimeError:
        if self.plan.is_backward:
            problem = f"`backward` wrote to `{label}`. Write to a clone."
        else:
            problem = f"it wrote to `{label}`. Add {label.partition('.')[0]!r} to `mutates`, or write to a clone."
        return RuntimeError(self._declaration.says(problem))

    def _conform(self, returned: list[Tensor], inputs: list[Tensor], integers: list[int]) -> list[Tensor]:
        """The results as the compiler assumes them to be: shaped as promised, and each with memory of its own."""
        plain: list[Tensor] = []
        for packing, tensor in zip(self.plan.result_packings, returned):
            self._unpack(packing, tensor, plain)
        taken = {storage for tensor in inputs for storage in storages_of(tensor)}
        results = []
        for output, tensor in zip(self.plan.outputs, plain):
            found = (list(tensor.shape), tensor.dtype, tensor.device)
            promised = (integers[output.size], output.dtype, output.device)
            if found != promised:
                summary = "shape {}, {} on {}".format
                raise self._declaration.disagrees_with_like(summary(*found), summary(*promised))
            strides = integers[output.stride]
            if not layout.is_laid_out(tensor, strides) and not self.plan.is_backward:
                if any(step == 0 and size > 1 for size, step in zip(tensor.shape, strides)):
                    raise self._declaration.disagrees_with_like(f"strides {tensor.stride()}", "an expanded tensor")
                if not self._warned_of_strides:
                    self._warned_of_strides = True
                    problem = _OTHER_STRIDES.format(tensor.stride(), tuple(strides))
                    warnings.warn(self._declaration.says(problem), stacklevel=1)
            # The compiler computes in a result's memory, and the function may have kept that.
            is_borrowed = not self._declaration.pure or tensor.storage_offset() or storages_of(tensor) & taken
            results.append((layout.copy_of if is_borrowed else layout.with_strides)(tensor, strides))
            taken |= storages_of(tensor)
        return results

    def _unpack(self, packing: Packing, tensor: Tensor, plain: list[Tensor]) -> None:
        promised = Tensor if isinstance(packing, int) else object_of(packing.cls)
        if type(tensor) is not promised and not (promised is Tensor and type(tensor) is torch.nn.Parameter):
            raise self._declaration.disagrees_with_like(f"a {type(tensor).__name__}", f"a {promised.__name__}")
        if isinstance(packing, int):
            plain.append(tensor.detach() if tensor.requires_grad else tensor)
            return
        context = tensor.__tensor_flatten__()[1]  # type: ignore[attr-defined]
        if not same_context(context, object_of(packing.context)):
            raise self._declaration.disagrees_with_like(f"the metadata {context!r}", repr(object_of(packing.context)))
        for name, part in packing.inner:
            self._unpack(part, getattr(tensor, name), plain)
