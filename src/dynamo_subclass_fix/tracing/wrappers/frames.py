"""A wrapper's protocol methods, where they run while Dynamo looks for frames. They are no programs to compile."""

from __future__ import annotations

import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterator
from types import FrameType

import torch
from torch._dynamo import eval_frame

from dynamo_subclass_fix.patching.seams import Seams


def _is_protocol_frame(frame: FrameType, *other_handlers: str) -> bool:
    code = frame.f_code
    if code.co_name in ("__torch_dispatch__", *other_handlers) and code.co_argcount:
        owner = frame.f_locals.get(code.co_varnames[0])
        return issubclass(owner if isinstance(owner, type) else type(owner), torch.Tensor)
    return code.co_name == "__tensor_unflatten__"


def is_worth_compiling(original: Callable[..., bool], frame: FrameType) -> bool:
    """Wraps `has_tensor_in_frame`. A function that such a method has had compiled on its own is compiled."""
    if _is_protocol_frame(frame):
        return False
    for caller, _ in traceback.walk_stack(inspect.currentframe()):
        if caller.f_globals is vars(eval_frame):
            break
        if _is_protocol_frame(caller):
            return False
    return original(frame)


def _set_callback(original: Callable[[object], object], callback: object) -> object:
    callers = (caller for caller, _ in traceback.walk_stack(inspect.currentframe()))
    is_nested = callback is not None and any(_is_protocol_frame(caller, "__torch_function__") for caller in callers)
    return original(None if is_nested else callback)


@contextlib.contextmanager
def nested_compilation_off() -> Iterator[None]:
    """While a handler runs on fakes, a function that it has had compiled must run as it is written."""
    seams = Seams()
    seams.wrap(
        eval_frame,
        "_maybe_set_eval_frame" if hasattr(eval_frame, "_maybe_set_eval_frame") else "set_eval_frame",
        _set_callback,
    )
    seams.commit()
    try:
        with torch._dynamo.config.patch(error_on_nested_fx_trace=False):  # type: ignore[attr-defined]
            yield
    finally:
        seams.revert()
