"""Gradients of a call that is not compiled."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from dynamo_subclass_fix.compat.tensor_kinds import is_wrapper_class
from dynamo_subclass_fix.opaque_ops.attributes import mentioned_names
from dynamo_subclass_fix.opaque_ops.containers import items_within, map_within
from dynamo_subclass_fix.opaque_ops.declaration import Declaration, is_differentiable
from dynamo_subclass_fix.opaque_ops.skeleton import as_class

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
    """The parameters of a module that its opaque method reads and that require a gradient."""
    parameters, trainable = getattr(owner, "_parameters", None), []
    if parameters:
        for name in mentioned_names(declaration, owner.__class__):
            if parameters.get(name) is not None and parameters[name].requires_grad:
                trainable.append(name)
    return trainable


def call_with_gradients(declaration: Declaration, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    bound = declaration.signature.bind(*args, **kwargs)
    bound.apply_defaults()
    tensors = {name: _tensors_in(value) for name, value in bound.arguments.items()}
    tracked = [name for name, found in tensors.items() if any_requires_grad(found)]
    if declaration.is_method:
        owner = declaration.positional[0]
        tracked += [f"{owner}.{name}" for name in trainable_attributes(declaration, bound.arguments[owner])]
    if not tracked:
        return declaration.function(*args, **kwargs)

    written = [tensor for name in declaration.mutates for tensor in tensors[name]]
    writes_floats = any(map(is_differentiable, written))
    declaration.check_gradient_can_flow(tracked, has_float_result=writes_floats, writes_floats=writes_floats)

    def run() -> Any:
        result = declaration.function(*args, **kwargs)
        new = [tensor for tensor in _tensors_in(result) if not any(tensor is other for other in written)]
        declaration.check_gradient_can_flow(tracked, any(map(is_differentiable, new)), writes_floats)
        return result

    if declaration.backward is None:
        return run()
    call = _Call(declaration, (bound.args, bound.kwargs), run)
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
    def __init__(self, declaration: Declaration, arguments: Any, run: Callable[[], Any]) -> None:
        self.declaration, self.run = declaration, run
        self.arguments = map_within(arguments, Tensor, _Gap)
        self.result: Any = None


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        result = call.run()
        outputs = _tensors_in(result)
        call.result = map_within(result, Tensor, _Gap)
        ctx.declaration, ctx.gaps = call.declaration, (call.arguments, [_Gap(output) for output in outputs])
        ctx.save_for_backward(*tensors, *outputs)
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
