"""The question that a compiled function asks before each call: whether FX is tracing it."""

from __future__ import annotations

from types import CellType, FunctionType

from dynamo_subclass_fix.compat.frames import never_a_root_frame
from dynamo_subclass_fix.compat.release import RELEASE

#: A function of `torch.fx._symbolic_trace`, which each compiled function holds in its closure under the same name.
FX_CHECK = "is_fx_tracing" if RELEASE < (2, 9) else "is_fx_symbolic_tracing"


@never_a_root_frame
def cell_of_fx_check(compiled: object) -> CellType | None:
    """None for a compiled module or class, whose methods are compiled one by one."""
    if not isinstance(compiled, FunctionType):
        return None
    return dict(zip(compiled.__code__.co_freevars, compiled.__closure__ or ())).get(FX_CHECK)
