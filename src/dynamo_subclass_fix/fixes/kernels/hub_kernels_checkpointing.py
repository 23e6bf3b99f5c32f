"""Let the `kernels` package note the running layer's kernels inside a checkpointed region.

transformers' attention layers set that variable on entry and restore it on exit. Dynamo refuses the write, as
recomputation would not repeat it; but the variable is read only while tracing, and nothing of the write remains.
"""

from __future__ import annotations

from collections.abc import Callable

from kernels._internals.layer.layer import CompileableContextVar
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer as with_side_effects  # type: ignore[attr-defined]

from dynamo_subclass_fix.patching.seams import Seams


def install(seams: Seams) -> None:
    seams.wrap(CompileableContextVar, "set", _write, expects=("self", "value"))
    seams.wrap(CompileableContextVar, "reset", _write, expects=("self", "token"))


def _write(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    return with_side_effects(original, *args, **kwargs)
