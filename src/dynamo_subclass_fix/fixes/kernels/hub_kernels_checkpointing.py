"""Let the `kernels` package note the running layer's kernels inside a checkpointed region.

transformers' attention layers set that variable on entry and restore it on exit. Dynamo refuses the write, as
recomputation would not repeat it; but the variable is read only while tracing, and nothing of the write remains.
"""

from __future__ import annotations

from collections.abc import Callable

from kernels._internals.layer.layer import CompileableContextVar
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables import UserDefinedObjectVariable, VariableTracker

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.trackers import is_a


def install(seams: Seams) -> None:
    seams.wrap(SideEffects, "check_allowed_side_effect", _check, expects=("self", "item"))


def _check(original: Callable[..., object], effects: SideEffects, item: VariableTracker, *args: object) -> object:
    if is_a(item, UserDefinedObjectVariable) and type(item.value) is CompileableContextVar:
        return True
    return original(effects, item, *args)
