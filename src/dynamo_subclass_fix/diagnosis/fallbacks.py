"""Why a function was not compiled, and what to do."""

from __future__ import annotations

import os

from dynamo_subclass_fix.diagnosis.compile_events import Enclosure, Fate, Outcome
from dynamo_subclass_fix.diagnosis.cures import cures_for, describe_stack, switch_on
from dynamo_subclass_fix.diagnosis.places import is_users
from dynamo_subclass_fix.diagnosis.recompiles import tidy_guard
from dynamo_subclass_fix.diagnosis.report import Break, Fallback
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


def fallback_after(found: Break, outcome: Outcome, line: int) -> Fallback:
    cause, where, remedy = _AFTER_BREAK[outcome.enclosure]
    place = found.library or found
    reason = f"the break at {os.path.basename(place.file)}:{place.line} {where}"
    advice = f"Remove that break{remedy}." if is_users(outcome.frame) else "See the advice for that break."
    return Fallback(outcome.frame.file, line, outcome.frame.function, cause, reason, advice)


def fallback_without_break(outcome: Outcome) -> Fallback | None:
    if outcome.fate not in _WITHOUT_BREAK:
        return None
    cause, reason, advice = _WITHOUT_BREAK[outcome.fate]
    detail = outcome.detail.replace("\n  Explanation:", ":")  # Later releases put only a title on the first line.
    reason = reason.format(detail=first_line(detail).rstrip(".: "))
    if outcome.fate is Fate.OVER_LIMIT and outcome.failed_guard:
        reason += f"; the guard that failed last is `{tidy_guard(outcome.failed_guard)}`"
    return Fallback(*outcome.frame, cause, reason, _cure_for(outcome.detail, outcome) or advice)


def fallback_for_rescue(outcome: Outcome) -> Fallback:
    advice = "Compile it with `fullgraph=True` to get the traceback, or put it under `torch.compiler.disable`."
    return Fallback(*outcome.frame, "subclass-error", outcome.rescue, _cure_for(outcome.rescue, outcome) or advice)


def _cure_for(error: str, outcome: Outcome) -> str | None:
    cures = cures_for(f"{error}\n{describe_stack(outcome.error_stack)}", outcome.modules)
    return switch_on(cures) if cures else None
