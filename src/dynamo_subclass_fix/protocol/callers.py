"""Which library has called a function on a wrapper. Some need their own rules, or their own message."""

from __future__ import annotations

import sys

#: The modules that only pass a call on.
_GO_BETWEENS = (
    "dynamo_subclass_fix.",
    "torch._compile",
    "torch._dynamo.",
    "torch._library.",
    "torch._ops",
    "torch._tensor",
    "torch._utils",
    "torch.autograd.function",
    "torch.distributed.c10d_logger",
    "torch.distributed.distributed_c10d",
    "torch.nn.functional",
    "torch.overrides",
)


def calling_module() -> str:
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(_GO_BETWEENS):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "")
