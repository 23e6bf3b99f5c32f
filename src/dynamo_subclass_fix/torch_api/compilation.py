"""What we remember during a compilation, and tracing a frame again when one way of tracing it fails halfway."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Generic, NoReturn, TypeVar

from torch._dynamo.exc import RestartAnalysis, Unsupported
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables.base import VariableTracker

from dynamo_subclass_fix.torch_api.trackers import Translator

Value = TypeVar("Value")


class Lifetime(enum.Enum):
    #: One pass over a frame, which makes at most one graph.
    GRAPH = enum.auto()
    #: All passes over a frame, as Dynamo may restart.
    FRAME = enum.auto()
    #: All compilations of one function, until Dynamo is reset.
    FUNCTION = enum.auto()


class Note(Generic[Value]):
    """A piece of state of which each compilation has its own. It lies on an object of Dynamo's that lives as long."""

    def __init__(self, name: str, make: Callable[[], Value], lifetime: Lifetime = Lifetime.GRAPH) -> None:
        self._key, self._make, self._lifetime = f"dynamo_subclass_fix: {name}", make, lifetime

    def _home(self, output: OutputGraph) -> dict[str, Any]:
        if self._lifetime is Lifetime.GRAPH:
            return vars(output)
        if self._lifetime is Lifetime.FRAME:
            return vars(output.root_tx.speculation_log)
        # It is None where there is only one compilation, as in `aot_compile`.
        return {} if output.frame_state is None else output.frame_state

    def peek(self, output: OutputGraph) -> Value | None:
        """None until somebody has used `of` or `set`."""
        return self._home(output).get(self._key)

    def of(self, output: OutputGraph) -> Value:
        value = self.peek(output)
        return self.set(output, self._make()) if value is None else value

    def set(self, output: OutputGraph, value: Value) -> Value:
        self._home(output)[self._key] = value
        return value


_FAILURES: Note[set[Hashable]] = Note("failures", set, Lifetime.FRAME)


def has_failed(tx: Translator, key: Hashable) -> bool:
    return key in _FAILURES.of(tx.output)


def restart(tx: Translator, keys: Iterable[Hashable], reason: str) -> NoReturn:
    _FAILURES.of(tx.output).update(keys)
    tx.speculation_log.clear()  # The next pass takes another path.
    raise RestartAnalysis(restart_reason=reason) from None


def trace_or_restart(tx: Translator, key: Hashable, trace: Callable[[], VariableTracker]) -> VariableTracker | None:
    """The result of `trace`; None if it has failed for this key in an earlier pass over the frame."""
    if has_failed(tx, key):
        return None
    try:
        return trace()
    except Unsupported as unsupported:
        unsupported.remove_from_stats()
        restart(tx, [key], str(unsupported))
