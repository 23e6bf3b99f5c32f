"""A wrapper's protocol methods, where they run while Dynamo looks for frames. They are no programs to compile."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable
from types import FrameType

import torch
from torch._dynamo import eval_frame


def _is_protocol_frame(frame: FrameType) -> bool:
    code = frame.f_code
    if code.co_name == "__torch_dispatch__" and code.co_argcount:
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
