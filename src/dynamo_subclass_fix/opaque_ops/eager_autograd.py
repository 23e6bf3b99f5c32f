"""Gradients of a call that is not compiled."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from dynamo_subclass_fix.opaque_ops.attributes import reachable
from dynamo_subclass_fix.opaque_ops.containers import items_within, map_within
from dynamo_subclass_fix.opaque_ops.declaration import Declaration, is_differentiable
from dynamo_subclass_fix.opaque_ops.old_releases import note_write
from dynamo_subclass_fix.opaque_ops.skeleton import as_class
from dynamo_subclass_fix.torch_api.tensors import is_autograd_recording, is_wrapper_class

_SCALARS = frozenset({type(None), bool, int, float, str, torch.dtype})


def any_requires_grad(values: Iterable[Any]) -> bool:
    """Every eager call pays for this, so the common types come first."""
    for value in values:
        cls = type(value)
        if cls is Tensor or cls is Parameter:
            if value.requires_grad:
                return True
        elif cls in _SCALARS:
            pass
        elif issubclass(cls, Tensor):
            with torch._C.DisableTorchFunctionSubclass():
                if value.requires_grad:
                    return True
        elif issubclass(cls, (list, tuple, dict)) and any_requires_grad(items_within(value)):
            return True
    return False


def trainable_attributes(declaration: Declaration, owner: Any) -> list[str]:
    """The tensors that an opaque method reads through `self`, and that require a gradient."""
    found = reachable(declaration, owner, declaration.positional[0])
    return [label for label, part in found if "." in label and any_requires_grad((part,))]


def call_noting_writes(declaration: Declaration, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Autograd cannot see a write through a raw pointer, and would use the new values for an earlier gradient."""
    result = declaration.function(*args, **kwargs)
    if declaration.mutates:
        for _, part in reachable(declaration, declaration.mutated_arguments(args, kwargs)):
            if isinstance(part, Tensor):
                note_write(part)
    return result


def call_with_gradients(declaration: Declaration, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    bound = declaration.signature.bind(*args, **kwargs)
    bound.apply_defaults()
    tensors = {name: _tensors_in(value) for name, value in bound.arguments.items()}
    tracked = [name for name, found in tensors.items() if any_requires_grad(found)]
    if declaration.is_method:
        tracked += trainable_attributes(declaration, bound.arguments[declaration.positional[0]])
    if not (tracked and is_autograd_recording()):
        return call_noting_writes(declaration, args, kwargs)

    written = [tensor for name in declaration.mutates for tensor in tensors[name]]
    writes_floats = any(map(is_differentiable, written))
    declaration.check_gradient_can_flow(tracked, has_float_result=writes_floats, writes_floats=writes_floats)

    def run() -> Any:
        result = call_noting_writes(declaration, args, kwargs)
        new = [tensor for tensor in _tensors_in(result) if not any(tensor is other for other in written)]
        declaration.check_gradient_can_flow(tracked, any(map(is_differentiable, new)), writes_floats)
        return result

    if declaration.backward is None:
        return run()
    call = _Call(declaration, (bound.args, bound.kwargs), written, run)
    outputs = _Differentiable.apply(call, *_tensors_in((bound.args, bound.kwargs)))
    return _fill(call.result, iter(outputs))


class _Gap:
    """Where a tensor was. Autograd keeps the tensor, so that checkpointing can free it, but may forget its class."""

    def __init__(self, tensor: Tensor) -> None:
        self.cls, self.attributes = type(tensor), vars(tensor)

    def fill(self, tensor: Tensor) -> Tensor:
        if vars(tensor) is self.attributes or is_wrapper_class(self.cls):
            return tensor
        return as_class(tensor, self.cls, self.attributes)


class _Call:
    def __init__(self, declaration: Declaration, arguments: Any, written: list[Tensor], run: Callable[[], Any]) -> None:
        self.declaration, self.written, self.run = declaration, written, run
        self.arguments = map_within(arguments, Tensor, _Gap)
        self.result: Any = None


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        result = call.run()
        outputs = _tensors_in(result)
        call.result = map_within(result, Tensor, _Gap)
        ctx.declaration, ctx.gaps = call.declaration, (call.arguments, [_Gap(output) for output in outputs])
        with torch._C.DisableTorchFunctionSubclass():
            kept = [t.clone() if any(t is other for other in call.written) else t for t in (*tensors, *outputs)]
        ctx.save_for_backward(*kept)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (args, kwargs), outputs = _fill(ctx.gaps, iter(ctx.saved_tensors))
        returned = ctx.declaration.backward(grads, tuple(outputs), *args, **kwargs)
        return (None, *ctx.declaration.gradients_from(returned, len(ctx.needs_input_grad) - 1))


def _tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in items_within(value) if isinstance(leaf, Tensor)]


def _fill(value: Any, tensors: Iterator[Tensor]) -> Any:
    return map_within(value, _Gap, lambda gap: gap.fill(next(tensors)))
