"""Trying one way of tracing a call, and tracing the frame again with another if that fails halfway."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from torch._dynamo.exc import RestartAnalysis, Unsupported
from torch._dynamo.variables.base import VariableTracker

from dynamo_subclass_fix.compat.basics import Translator


def attempt(tx: Translator, key: Hashable, trace: Callable[[], VariableTracker]) -> VariableTracker | None:
    """The result of `trace`; None if it has failed for this key in an earlier pass over the frame."""
    log = tx.speculation_log  # the one object that lives through the restarts of a compilation
    failed = vars(log).setdefault("_subclass_fix_failed", set())
    if key in failed:
        return None
    try:
        return trace()
    except Unsupported as refusal:
        refusal.remove_from_stats()
        failed.add(key)
        log.clear()  # The next pass takes another path.
        raise RestartAnalysis(restart_reason=str(refusal)) from None
