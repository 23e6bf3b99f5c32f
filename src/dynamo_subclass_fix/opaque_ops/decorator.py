"""The decorator, and the choice between calling the function and recording it."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast, overload

import torch

from dynamo_subclass_fix.opaque_ops.declaration import DECLARATIONS, Declaration
from dynamo_subclass_fix.opaque_ops.eager_autograd import (
    any_requires_grad,
    call_noting_writes,
    call_with_gradients,
    trainable_attributes,
)
from dynamo_subclass_fix.opaque_ops.record import record
from dynamo_subclass_fix.torch_api.frames import (
    count_dispatch_modes,
    is_dispatch_tracing,
    is_dynamo_tracing,
    never_a_root_frame,
    set_frame_callback,
)

Function = TypeVar("Function", bound=Callable[..., Any])


@overload
def opaque(
    function: Function,
    /,
    *,
    like: Callable[..., Any] | None = None,
    mutates: str | Iterable[str] = (),
    backward: Callable[..., Any] | None = None,
    capturable: bool = False,
) -> Function: ...


@overload
def opaque(
    *,
    like: Callable[..., Any] | None = None,
    mutates: str | Iterable[str] = (),
    backward: Callable[..., Any] | None = None,
    capturable: bool = False,
) -> Callable[[Function], Function]: ...


def opaque(
    function: Any = None,
    /,
    *,
    like: Callable[..., Any] | None = None,
    mutates: str | Iterable[str] = (),
    backward: Callable[..., Any] | None = None,
    capturable: bool = False,
) -> Any:
    """Make a function that uses `data_ptr()`, ctypes or Triton one operator in compiled graphs.

    Args:
        like: takes the function's arguments and returns empty tensors shaped like its results.
            It is needed unless the function returns nothing.
        mutates: the names of the parameters whose tensors the function writes to.
        backward: `backward(grads, outputs, *args)` returns a gradient or None for each tensor argument.
            `grads` and `outputs` are tuples with an entry for each tensor result.
        capturable: whether a CUDA graph may stand in for the function and for `backward`. They must only launch
            kernels on the current stream, and never wait for the GPU.
    """
    decorate = functools.partial(opaque, like=like, mutates=mutates, backward=backward, capturable=capturable)
    if function is None:
        return decorate
    if isinstance(function, (staticmethod, classmethod)):
        return type(function)(decorate(function.__func__))
    if not callable(function):
        raise TypeError(f"opaque decorates a function, not {type(function).__name__}. Its options are keywords.")
    name = Declaration(function, like, mutates, backward, capturable).name

    def entry(*args: Any, **kwargs: Any) -> Any:
        return _call(name, args, kwargs)

    # Dynamo limits recompilations by code object, so each function gets its own.
    cast(types.FunctionType, entry).__code__ = entry.__code__.replace(co_name=name)
    return functools.update_wrapper(entry, function, updated=())


@never_a_root_frame
def _call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if is_dynamo_tracing():
        return record(name, args, kwargs)
    # After a graph break in the caller Dynamo is still watching, and would trace into the function.
    callback = set_frame_callback(None)
    try:
        if count_dispatch_modes() and is_dispatch_tracing():
            return record(name, args, kwargs)
        declaration = getattr(DECLARATIONS, name)
        if torch.is_grad_enabled() and (
            any_requires_grad(args)
            or (kwargs and any_requires_grad(kwargs.values()))
            or declaration.backward is not None  # A default may require a gradient.
            or (declaration.is_method and args and trainable_attributes(declaration, args[0]))
        ):
            result = call_with_gradients(declaration, args, kwargs)
        else:
            result = call_noting_writes(declaration, args, kwargs)
        if result is not None and declaration.like is None:
            raise declaration.missing_like()
        return result
    finally:
        set_frame_callback(callback)


def is_opaque(function: Any) -> bool:
    return getattr(function, "__globals__", None) is globals()
