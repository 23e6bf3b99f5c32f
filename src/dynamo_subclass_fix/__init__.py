"""Compile models whose weights are tensor subclasses to one graph. Importing this applies the patches."""

from __future__ import annotations

import contextlib
import importlib
from typing import TYPE_CHECKING, Any

from dynamo_subclass_fix.switches import apply, disabled, revert, status

if TYPE_CHECKING:
    from dynamo_subclass_fix.diagnosis import watch
    from dynamo_subclass_fix.opaque_ops import opaque
    from dynamo_subclass_fix.protocol import TraceableTensor

__version__ = "0.1.0"
__all__ = ["TraceableTensor", "apply", "disabled", "opaque", "revert", "status", "watch"]

# These need torch, which importing this package must not load.
_LAZY = {"TraceableTensor": "protocol", "opaque": "opaque_ops", "watch": "diagnosis"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
    return value


def __dir__() -> list[str]:
    # help() reads each name listed here, so one that needs a missing or newer torch is left out. Using it says why.
    for name in _LAZY:
        with contextlib.suppress(ImportError, RuntimeError):
            __getattr__(name)
    return sorted(globals())


apply()
