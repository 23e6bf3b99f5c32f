"""The decorator, which records a call that is compiled, and runs any other with its gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, overload

import torch
from torch import Tensor
from torch.nn import Parameter

from dynamo_subclass_fix.opaque_ops.attributes import reachable
from dynamo_subclass_fix.opaque_ops.containers import items_within, map_within, tensors_among
from dynamo_subclass_fix.opaque_ops.declaration import Declaration, Hook, declaration_of, is_differentiable
from dynamo_subclass_fix.opaque_ops.old_releases import note_write
from dynamo_subclass_fix.opaque_ops.record import record
from dynamo_subclass_fix.opaque_ops.skeleton import as_class
from dynamo_subclass_fix.torch_api import frames
from dynamo_subclass_fix.torch_api.frames import count_dispatch_modes, is_dynamo_tracing, set_frame_callback
from dynamo_subclass_fix.torch_api.tensors import is_autograd_recording, is_wrapper_class

if TYPE_CHECKING:
    from typing_extensions import Unpack

Function = TypeVar("Function", bound=Hook)
_SCALARS = frozenset({type(None), bool, int, float, str, torch.dtype})


class _Options(TypedDict, total=False):
    like: Hook | None
    mutates: str | Iterable[str]
    backward: Hook | None
    capturable: bool
    pure: bool


@overload
def opaque(function: Function, /, **options: Unpack[_Options]) -> Function: ...
@overload
def opaque(**options: Unpack[_Options]) -> Callable[[Function], Function]: ...
def opaque(
    function: Any = None,
    /,
    *,
    like: Hook | None = None,
    mutates: str | Iterable[str] = (),
    backward: Hook | None = None,
    capturable: bool = False,
    pure: bool = False,
) -> object:
    """Make a function that uses `data_ptr()`, ctypes or Triton one operator in compiled graphs.

    Args:
        like: takes the function's arguments and returns empty tensors shaped like its results.
            It is needed unless the function returns nothing.
        mutates: the names of the parameters whose tensors the function writes to.
        backward: `backward(grads, outputs, *args)` returns a gradient or None for each tensor argument.
            `grads` and `outputs` are tuples with an entry for each tensor result.
        capturable: whether a CUDA graph may replace the runs of the function and of `backward`. They must only
            launch kernels on the current stream, and never wait for the GPU.
        pure: a promise that the results depend on the arguments alone and are new tensors, and that nothing else
            changes but what `mutates` names. The compiler may then drop or repeat a call, and most checks are skipped.
    """
    decorate = functools.partial(
        opaque, like=like, mutates=mutates, backward=backward, capturable=capturable, pure=pure
    )
    if function is None:
        return decorate
    if isinstance(function, (staticmethod, classmethod)):
        return type(function)(decorate(function.__func__))
    if not callable(function):
        raise TypeError(f"opaque decorates a function, not {type(function).__name__}. Its options are keywords.")
    declaration = Declaration(function, like, mutates, backward, capturable, pure)

    name = declaration.name  # Some releases cannot trace a closure that holds the object.

    def entry(*args: object, **kwargs: object) -> object:
        return _call(name, args, kwargs)

    # Dynamo limits recompilations by code object, so each function gets its own.
    entry.__code__ = entry.__code__.replace(co_name=name)
    vars(entry)["_declaration"] = declaration
    return functools.update_wrapper(entry, function, updated=())


@frames.never_a_root_frame
def _call(name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    if is_dynamo_tracing():
        return record(name, args, kwargs)
    # After a graph break in the caller Dynamo is still watching, and would trace into the function.
    callback = set_frame_callback(None)
    try:
        if count_dispatch_modes() and frames.is_dispatch_tracing():
            return record(name, args, kwargs)
        declaration = declaration_of(name)
        if torch.is_grad_enabled() and (
            _any_requires_grad(args)
            or (kwargs and _any_requires_grad(kwargs.values()))
            or declaration.backward is not None  # A default may require a gradient.
            or (declaration.is_method and args and _trainable_attributes(declaration, args[0]))
        ):
            result = _call_with_gradients(declaration, args, kwargs)
        else:
            result = _call_noting_writes(declaration, args, kwargs)
        if result is not None and declaration.like is None:
            raise declaration.missing_like()
        return result
    finally:
        set_frame_callback(callback)


def _any_requires_grad(values: Iterable[Any]) -> bool:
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
        elif issubclass(cls, (list, tuple, dict)) and _any_requires_grad(items_within(value)):
            return True
    return False


def _trainable_attributes(declaration: Declaration, owner: object) -> list[str]:
    """The tensors that an opaque method reads through `self`, and that require a gradient."""
    found = reachable(declaration, owner, declaration.positional[0])
    return [label for label, part in found if "." in label and _any_requires_grad((part,))]


def _call_noting_writes(declaration: Declaration, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    """Autograd cannot see a write through a raw pointer, and would use the new values for an earlier gradient."""
    result = declaration.function(*args, **kwargs)
    if declaration.mutates:
        given: list[tuple[int | str, object]] = [*enumerate(args), *kwargs.items()]
        mutated = [value for place, value in given if declaration.parameter_at(place) in declaration.mutates]
        for _, part in reachable(declaration, mutated):
            if isinstance(part, Tensor):
                note_write(part)
    return result


def _call_with_gradients(declaration: Declaration, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    bound = declaration.signature.bind(*args, **kwargs)
    bound.apply_defaults()
    tensors = {name: tensors_among(value) for name, value in bound.arguments.items()}
    tracked = [name for name, found in tensors.items() if _any_requires_grad(found)]
    if declaration.is_method:
        tracked += _trainable_attributes(declaration, bound.arguments[declaration.positional[0]])
    if not (tracked and is_autograd_recording()):
        return _call_noting_writes(declaration, args, kwargs)

    written = [tensor for name in declaration.mutates for tensor in tensors[name]]
    writes_floats = any(map(is_differentiable, written))
    declaration.check_gradient_can_flow(tracked, has_float_result=writes_floats, writes_floats=writes_floats)

    def run() -> object:
        result = _call_noting_writes(declaration, args, kwargs)
        new = [tensor for tensor in tensors_among(result) if not any(tensor is other for other in written)]
        declaration.check_gradient_can_flow(tracked, any(map(is_differentiable, new)), writes_floats)
        return result

    if declaration.backward is None:
        return run()
    call = _Call(declaration, (bound.args, bound.kwargs), written, run)
    outputs = _Differentiable.apply(call, *tensors_among((bound.args, bound.kwargs)))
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
    def __init__(self, declaration: Declaration, arguments: object, written: list[Tensor], run: Hook) -> None:
        self.declaration, self.written, self.run = declaration, written, run
        self.arguments = map_within(arguments, Tensor, _Gap)
        self.result: object = None


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        result = call.run()
        outputs = tensors_among(result)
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


def _fill(value: object, tensors: Iterator[Tensor]) -> Any:
    return map_within(value, _Gap, lambda gap: gap.fill(next(tensors)))
