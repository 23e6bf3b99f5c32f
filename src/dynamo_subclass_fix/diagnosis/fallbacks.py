"""Why a function was not compiled, or was compiled again, and what to do."""

from __future__ import annotations

import os
import re

from dynamo_subclass_fix.compat.compile_events import Enclosure, Fate, Outcome
from dynamo_subclass_fix.diagnosis.report import Break, Fallback, Recompile
from dynamo_subclass_fix.diagnosis.text import first_line

_AFTER_BREAK = {
    Enclosure.LOOP: ("break-in-loop", "is inside a loop", ", or move the loop's body into a function of its own"),
    Enclosure.BLOCK: ("break-in-block", "is inside a `try` or `with` block", ", or move it out of the block"),
    None: ("break", "is at an instruction after which Dynamo cannot resume", ""),
}
_SEE_TRACEBACK = (
    'If the function works eagerly, this is a bug in the compiler; `backend="aot_eager"` shows whether in Inductor.'
)
_WITHOUT_BREAK = {
    Fate.OVER_LIMIT: (
        "recompile-limit",
        "it hit the cache limit `torch._dynamo.config.{detail}`, so inputs that no earlier graph fits are not compiled",
        "Remove the cause of its recompilations, or raise that limit.",
    ),
    Fate.CRASHED: ("error", "compiling it raised {detail}", _SEE_TRACEBACK),
    Fate.CRASH_SUPPRESSED: (
        "suppressed-error",
        "`torch._dynamo.config.suppress_errors` hid {detail}",
        "Switch `suppress_errors` off to get the traceback.",
    ),
    Fate.SKIPPED: ("skipped", "Dynamo skipped it: {detail}", "Run with `TORCH_LOGS=+dynamo` to see more."),
    Fate.GENERATOR: (
        "generator",
        "a generator is compiled only as part of a compiled function that consumes it",
        "Compile the function that loops over it, or the work between its `yield`s.",
    ),
    Fate.UNDER_DISPATCH_MODE: (
        "dispatch-mode",
        "it was called under a `TorchDispatchMode`, such as `FlopCounterMode`",
        "Call the compiled function outside the mode. Some releases skip it for good after one such call.",
    ),
    Fate.DISABLED: (
        "compiler-disabled",
        "the compiler is switched off",
        "Unset `TORCH_COMPILE_DISABLE` and `torch._dynamo.config.disable`.",
    ),
}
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


def fallback_after(found: Break, outcome: Outcome, line: int) -> Fallback:
    cause, where, remedy = _AFTER_BREAK[outcome.enclosure]
    place = found.library or found
    reason = f"the break at {os.path.basename(place.file)}:{place.line} {where}"
    return Fallback(outcome.frame.file, line, outcome.frame.function, cause, reason, f"Remove that break{remedy}.")


def fallback_without_break(outcome: Outcome) -> Fallback | None:
    if outcome.fate not in _WITHOUT_BREAK:
        return None
    cause, reason, advice = _WITHOUT_BREAK[outcome.fate]
    detail = outcome.detail.replace("\n  Explanation:", ":")  # Later releases put only a title on the first line.
    reason = reason.format(detail=first_line(detail).rstrip(".: "))
    if outcome.fate is Fate.OVER_LIMIT and outcome.failed_guard:
        reason += f"; the guard that failed last is `{_tidy(outcome.failed_guard)}`"
    return Fallback(*outcome.frame, cause, reason, advice)


def recompile_of(outcome: Outcome) -> Recompile:
    guard = _tidy(outcome.failed_guard or "unknown")
    reason, advice = next((reason, advice) for pattern, reason, advice in _GUARDS if re.search(pattern, guard))
    return Recompile(*outcome.frame, guard, reason, advice)


def _tidy(guard: str) -> str:
    """With values named as the source names them, and without the remarks that some releases add."""
    guard = re.sub(r"\b[LG]\['(\w+)'\]", r"\1", guard)
    guard = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", guard)
    return first_line(re.split(r"  # |, consider using ", guard)[0]).strip()
