"""How releases differ, as far as a report must know."""

from __future__ import annotations

from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from dynamo_subclass_fix.torch_api.release import RELEASE


def dispatch_mode_stops_compilation() -> bool:
    return RELEASE >= (2, 5) and any(
        not mode.is_infra_mode() and not getattr(mode, "ignore_compile_internals", lambda: False)()
        for mode in _get_current_dispatch_mode_stack()
    )
