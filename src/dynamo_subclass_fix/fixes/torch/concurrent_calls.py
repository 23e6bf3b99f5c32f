"""Let one thread call compiled code while another compiles.

A compiled function refuses to be traced by FX, but asks a flag that all threads share, and which AOTAutograd and
Inductor raise as they work. Only the compiled function's own check is changed: Dynamo knows torch's by its identity.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from torch._dynamo.eval_frame import _TorchDynamoContext
from torch.fx import _symbolic_trace

from dynamo_subclass_fix.fixes.torch.old_releases import FX_CHECK
from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.frames import is_running, never_a_root_frame


def install(seams: Seams) -> None:
    seams.require(_symbolic_trace, FX_CHECK)
    seams.wrap(_TorchDynamoContext, "__call__", functools.partial(_decorate, seams), expects=("self", "fn"))
    # `torch.compile` may itself be called from compiled code, after a graph break.
    seams.change(lambda: never_a_root_frame(_TorchDynamoContext.__call__), undo=lambda: None)


@never_a_root_frame
def _decorate(seams: Seams, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    compiled = original(*args, **kwargs)
    if (cell := _cell_of_fx_check(compiled)) is not None:
        cell.cell_contents = functools.partial(_is_tracing_this_thread, seams, cell.cell_contents)
    return compiled


@never_a_root_frame
def _is_tracing_this_thread(seams: Seams, is_tracing_any_thread: Callable[[], bool]) -> bool:
    if not is_tracing_any_thread():
        return False
    if is_running(_symbolic_trace.Tracer.trace):
        return True
    seams.count_use()
    return False


@never_a_root_frame
def _cell_of_fx_check(compiled: object) -> CellType | None:
    """None for a compiled module or class, whose methods are compiled one by one."""
    if not isinstance(compiled, FunctionType):
        return None
    return dict(zip(compiled.__code__.co_freevars, compiled.__closure__ or ())).get(FX_CHECK)
