"""Compile models whose weights are tensor subclasses to one graph. Importing this applies the patches."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dynamo_subclass_fix.lazy_names import provide_lazily
from dynamo_subclass_fix.switches import apply, disabled, revert, status

if TYPE_CHECKING:
    from dynamo_subclass_fix.diagnosis import watch
    from dynamo_subclass_fix.opaque_ops import opaque
    from dynamo_subclass_fix.protocol import TraceableTensor, convert_weights

__version__ = "0.2.0"
__all__ = ["TraceableTensor", "apply", "convert_weights", "disabled", "opaque", "revert", "status", "watch"]

# These need torch, which importing this package must not load.
provide_lazily(
    __name__,
    {"TraceableTensor": "protocol", "convert_weights": "protocol", "opaque": "opaque_ops", "watch": "diagnosis"},
)


apply()
