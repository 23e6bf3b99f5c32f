"""Let one thread call compiled code while another compiles.

A compiled function refuses to be traced by FX, but asks a flag that all threads share, and which AOTAutograd and
Inductor raise as they work. Only the compiled function's own check is changed: Dynamo knows torch's by its identity.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType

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
def _decorate(seams: Seams, original: Callable[..., object], *args: object, **kwargs: object) -> object:
    compiled = original(*args, **kwargs)
    # A compiled module or class is no function; its methods are compiled one by one.
    if isinstance(compiled, FunctionType) and FX_CHECK in compiled.__code__.co_freevars and compiled.__closure__:
        cell = compiled.__closure__[compiled.__code__.co_freevars.index(FX_CHECK)]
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
