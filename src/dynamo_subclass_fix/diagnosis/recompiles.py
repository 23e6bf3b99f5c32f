"""Why a function was compiled again, and what to do."""

from __future__ import annotations

import re

from dynamo_subclass_fix.diagnosis.compile_events import Outcome
from dynamo_subclass_fix.diagnosis.report import Recompile
from dynamo_subclass_fix.diagnosis.text import first_line

#: A pattern for the failed guard, the reason, and the advice. The first that matches counts.
_GUARDS = (
    (
        r"^___stack\d+ == ",
        "a Python value that a graph break produced, such as the result of `item()`, changed",
        "Remove the break on that line.",
    ),
    (
        r"Guard failed on a parameter",
        "the same code runs for modules whose parameters differ in shape",
        "Remove the breaks that make each layer a graph of its own, or set "
        "`torch._dynamo.config.force_parameter_static_shapes = False`.",
    ),
    (
        r"size mismatch|\.size\(\)\[|stride mismatch at",
        "an input's shape or strides changed",
        "Call `torch._dynamo.mark_dynamic(x, dim)` before the first call, pass `dynamic=True`, or pad to one shape. "
        "Sizes 0 and 1 always get a graph of their own, and so do other layouts unless you call `contiguous()`.",
    ),
    (r"rank mismatch", "an input's number of dimensions changed", "Reshape the inputs to one number of dimensions."),
    (
        r"requires_grad mismatch",
        "an input's `requires_grad` changed",
        "Give the first call's inputs the same `requires_grad` as later ones.",
    ),
    (
        r"dtype mismatch|dispatch key set mismatch|device.* mismatch",
        "an input's dtype, device or inference mode changed",
        "Convert the inputs before the call.",
    ),
    (
        r"GLOBAL_STATE|\.training\b",
        "a mode changed: gradients, autocast, or `train()` and `eval()`",
        "One graph for each mode is normal.",
    ),
    (r"BACKEND_MATCH", "it was compiled with another backend", "Call `torch.compile` once, and reuse its result."),
    (
        r"check_type_id|expected type of|is (not )?None",
        "a value's type changed",
        "Pass the same type on every call; for a cache that starts as `None`, fill it before the first call.",
    ),
    (
        r"check_obj_id",
        "an object that the graph depends on was replaced",
        "Make such functions, classes and modules once, outside the loop.",
    ),
    (r"\blen\(", "a container's length changed", "Stack its tensors into one, or keep its length fixed."),
    (
        r" == ",
        "a Python value that the graph holds as a constant changed",
        "Pass a number that changes as a tensor, and keep counters out of the compiled function.",
    ),
    (r"", "something that the graph assumed changed", "`TORCH_LOGS=recompiles_verbose` lists every failed guard."),
)


def recompile_of(outcome: Outcome) -> Recompile:
    guard = tidy_guard(outcome.failed_guard or "unknown")
    reason, advice = next((reason, advice) for pattern, reason, advice in _GUARDS if re.search(pattern, guard))
    return Recompile(*outcome.frame, guard, reason, advice)


def tidy_guard(guard: str) -> str:
    """With values named as the source names them, and without the remarks that some releases add."""
    guard = re.sub(r"\b[LG]\['(\w+)'\]", r"\1", guard)
    guard = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", guard)
    return first_line(re.split(r"  # |, consider using ", guard)[0]).strip()
