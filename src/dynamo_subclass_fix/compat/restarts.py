"""Trying one way of tracing a call, and tracing the frame again with another if that fails halfway."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import NoReturn

from torch._dynamo.exc import RestartAnalysis, Unsupported
from torch._dynamo.variables.base import VariableTracker

from dynamo_subclass_fix.compat.basics import Translator


def _failures(tx: Translator) -> set[Hashable]:
    """The log is the one object that lives through the restarts of a compilation."""
    return vars(tx.speculation_log).setdefault("_subclass_fix_failures", set())


def has_failed(tx: Translator, key: Hashable) -> bool:
    return key in _failures(tx)


def restart(tx: Translator, keys: Iterable[Hashable], reason: str) -> NoReturn:
    _failures(tx).update(keys)
    tx.speculation_log.clear()  # The next pass takes another path.
    raise RestartAnalysis(restart_reason=reason) from None


def attempt(tx: Translator, key: Hashable, trace: Callable[[], VariableTracker]) -> VariableTracker | None:
    """The result of `trace`; None if it has failed for this key in an earlier pass over the frame."""
    if has_failed(tx, key):
        return None
    try:
        return trace()
    except Unsupported as refusal:
        refusal.remove_from_stats()
        restart(tx, [key], str(refusal))
