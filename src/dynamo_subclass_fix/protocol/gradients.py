"""Autograd sees a wrapper and not its fields. Where Python code goes from one to the other, this joins them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from dynamo_subclass_fix.protocol.wrapper import Geometry, Wrapper, assemble, build, laid_out, values_of
from dynamo_subclass_fix.torch_api.modes import OwnThreadsMode
from dynamo_subclass_fix.torch_api.schemas import Args, Kwargs, OperatorCall, tensors_in
from dynamo_subclass_fix.torch_api.tensors import is_autograd_recording, storages_of


class _AlsoBackwardThrough(torch.autograd.Function):
    """The value of `result`, whose gradient goes to `reference` as well."""

    @staticmethod
    def forward(ctx: object, result: Tensor, reference: Tensor) -> Tensor:
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(gradient if needed else None for needed in ctx.needs_input_grad)


class _WithoutEffects(OwnThreadsMode):
    """Stops a call that repeats a rule's work from drawing other random numbers, or writing an argument again."""

    def __init__(self, function: object, wrapper: Wrapper, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self._rule = f"{type(wrapper).__name__}'s rule for {getattr(function, '__name__', function)}"
        self._storages = {storage for tensor in arguments for storage in storages_of(tensor)}

    def __torch_dispatch__(self, operator: OpOverload, types: object, args: Args = (), kwargs: Any = None) -> object:
        call = OperatorCall(operator, args, kwargs or {})
        writes = any(storages_of(t) & self._storages for t in call.written_tensors())
        if writes or call.draws_random_numbers():
            raise RuntimeError(
                f"{self._rule} reads the inner tensors of a trainable tensor. Its gradient would be found by making "
                f"the call again, but {operator} {'writes to an argument' if writes else 'is random'}. "
                "Compute from `.dense()` in the rule, or return NotImplemented if the tensor `requires_grad`."
            )
        return operator(*args, **call.kwargs)


@torch._dynamo.allow_in_graph
def differentiable_dense(wrapper: Wrapper) -> Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        if wrapper.requires_grad and is_autograd_recording():
            values = torch.ops.aten.alias_copy.default(wrapper)
        else:
            with torch._C._DisableAutocast():
                values = values_of(wrapper)
        return laid_out(values, wrapper)


def construct(cls: type[Wrapper], fields: Kwargs) -> Any:
    """A new wrapper, whose gradient reaches the tensors it was made of as it would through `dense()`."""
    live = {name: value for name, value in fields.items() if isinstance(value, Tensor) and value.requires_grad}
    wrapper = build(cls, {**fields, **{name: value.detach() for name, value in live.items()}})
    if not live or not is_autograd_recording():
        return wrapper
    with torch._C.DisableTorchFunctionSubclass(), torch._C._DisableAutocast():
        reference = assemble(cls, fields, Geometry.of(wrapper))._compute_dense()
        return _AlsoBackwardThrough.apply(wrapper, reference) if reference.requires_grad else wrapper


def with_wrapper_gradients(result: object, function: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
    """A rule that reads inner tensors cuts its wrapper off from autograd. So take the gradient of `dense()`."""
    if not is_autograd_recording():
        return result
    inputs, outputs = tensors_in((args, kwargs)), tensors_in(result)
    trainable = [tensor for tensor in inputs if isinstance(tensor, Wrapper) and tensor.requires_grad]
    if not trainable or not outputs or any(output is tensor for output in outputs for tensor in inputs):
        return result
    cut_off = {id(wrapper) for wrapper in trainable} - _inputs_reached(outputs, inputs)
    if not cut_off:
        return result
    args, kwargs = tree_map_only(Tensor, lambda t: t if id(t) in cut_off else t.detach(), (args, kwargs))
    with _WithoutEffects(function, next(wrapper for wrapper in trainable if id(wrapper) in cut_off), inputs):
        references = iter(tensors_in(function(*args, **kwargs)))

    def joined(output: Tensor) -> Tensor:
        reference = next(references)
        return _AlsoBackwardThrough.apply(output, reference) if reference.requires_grad else output

    return tree_map_only(Tensor, joined, result)


def _inputs_reached(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> set[int]:
    """The ids of the inputs that the outputs' gradients flow to."""
    edges = {(tensor.grad_fn, tensor.output_nr): id(tensor) for tensor in inputs if tensor.grad_fn is not None}
    pending = [(output.grad_fn, output.output_nr) for output in outputs]
    reached, seen = set(), set()
    while pending:
        edge = node, _ = pending.pop()
        if edge in edges:
            reached.add(edges[edge])
        elif node is not None and hasattr(node, "variable"):
            reached.add(id(node.variable))
        elif node is not None and node not in seen:
            seen.add(node)
            pending.extend(node.next_functions)
    return reached
