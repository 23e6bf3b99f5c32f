"""`watch()`, and the one set of hooks that serves every open watch."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

from dynamo_subclass_fix.diagnosis.compile_events import Outcome, why_unwatchable
from dynamo_subclass_fix.diagnosis.report import Report
from dynamo_subclass_fix.patching.seams import SeamError, Seams

Listener = Callable[[Outcome], None]

_listeners: list[Listener] = []
_installed: list[Seams] = []
_lock = threading.RLock()


@contextlib.contextmanager
def watch(*, reset: bool = True) -> Iterator[Report]:
    """Yield a report of the graphs, breaks and recompilations of this block, in any thread. It fills as they happen.

    Only compiling can be watched, so code that was compiled before is compiled afresh. With `reset=False` it is
    kept, and the report shows just what more is compiled.
    """
    if (problem := why_unwatchable()) is not None:
        raise RuntimeError(problem)
    from torch._dynamo import reset_code_caches

    from dynamo_subclass_fix.diagnosis.collector import Collector

    collector = Collector(Report())
    if reset:
        reset_code_caches()  # Unlike `reset()`, this keeps the user's compile callbacks.
    listen(collector.add)
    try:
        yield collector.report
    finally:
        with _lock:
            _listeners.remove(collector.add)
            if not _listeners:
                _installed.pop().revert()
        collector.refresh_patches()


def listen(listener: Listener) -> None:
    from dynamo_subclass_fix.diagnosis.compile_hooks import Hooks

    with _lock:
        if not _installed:
            seams = Seams()
            try:
                Hooks(_deliver).install(seams)
            except SeamError as error:
                raise RuntimeError(f"this build of torch cannot be watched: {error}") from None
            seams.commit()
            _installed.append(seams)
        _listeners.append(listener)


def _deliver(outcome: Outcome) -> None:
    with _lock:
        for listener in _listeners:
            listener(outcome)
