"""What the running release offers and refuses, as far as a report must know."""

from __future__ import annotations

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from dynamo_subclass_fix.torch_api.release import RELEASE


def can_trace_skipped_functions() -> bool:
    return hasattr(torch._dynamo, "dont_skip_tracing")


def dispatch_mode_stops_compilation() -> bool:
    return RELEASE >= (2, 5) and any(
        not mode.is_infra_mode() and not getattr(mode, "ignore_compile_internals", lambda: False)()
        for mode in _get_current_dispatch_mode_stack()
    )
