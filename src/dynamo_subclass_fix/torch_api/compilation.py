"""What we remember during a compilation, and tracing a frame again when one way of tracing it turns out wrong."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Generic, NoReturn, TypeVar

from torch._dynamo.exc import RestartAnalysis, Unsupported
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables.base import VariableTracker

from dynamo_subclass_fix.torch_api.frames import frames_of
from dynamo_subclass_fix.torch_api.trackers import Translator

Value = TypeVar("Value")
#: What a backend makes of a graph.
Compiled = Callable[..., Any]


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
        self.key, self._make, self._lifetime = f"dynamo_subclass_fix: {name}", make, lifetime
        self._is_of_graph = lifetime is Lifetime.GRAPH

    def _home(self, output: OutputGraph) -> dict[str, Any]:
        if self._is_of_graph:
            return vars(output)
        if self._lifetime is Lifetime.FRAME:
            return vars(output.root_tx.speculation_log)
        # It is None where there is only one compilation, as in `aot_compile`.
        return {} if output.frame_state is None else output.frame_state

    def peek(self, output: OutputGraph) -> Value | None:
        """None until somebody has used `of` or `set`."""
        # Every compilation asks this thousands of times, so the common case saves a call.
        return (output.__dict__ if self._is_of_graph else self._home(output)).get(self.key)

    def of(self, output: OutputGraph) -> Value:
        value = self.peek(output)
        return self.set(output, self._make()) if value is None else value

    def take_from(self, frame_state: dict[str, Any] | None) -> Value | None:
        """Remove a note of a function, once the compilation that wrote it is over."""
        return None if frame_state is None else frame_state.pop(self.key, None)

    def set(self, output: OutputGraph, value: Value) -> Value:
        self._home(output)[self.key] = value
        return value


#: How many calls that print, log or warn have been traced.
OUTPUT_CALLS = Note("output calls", int)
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


_DOUBTS: Note[list[tuple[Hashable, Callable[[], object]]]] = Note("doubts", list)
#: Whether tracing is over, so that the doubts are being settled or have been.
HAS_ENDED = Note("has ended", bool)


def site_of(tx: Translator) -> Hashable:
    """The instruction that is being traced and the calls that led to it, which are the same after a restart."""
    return tuple((frame.f_code, frame.instruction_pointer) for frame in frames_of(tx.output.current_tx))


def proved_wrong(tx: Translator, topic: Hashable, is_wrong: Callable[[], object]) -> bool:
    """For a step that only the rest of the graph can prove wrong. `is_wrong` is asked when the graph ends.

    If it says so, the frame is traced again, and this time the answer here is True.
    """
    key = (topic, site_of(tx))
    if has_failed(tx, key):
        return True
    _DOUBTS.of(tx.output).append((key, is_wrong))
    return False


def settle_doubts(original: Callable[..., Value], output: OutputGraph, *args: object, **kwargs: object) -> Value:
    """A patch that uses `proved_wrong` wraps `OutputGraph.compile_subgraph` with this."""
    HAS_ENDED.set(output, True)
    if doubts := _DOUBTS.peek(output):
        _DOUBTS.set(output, [])
        if wrong := [key for key, is_wrong in doubts if is_wrong()]:
            restart(output.root_tx, wrong, "a later step has shown that an earlier one cannot be traced")
    return original(output, *args, **kwargs)


def is_fullgraph(tx: Translator) -> bool:
    """Whether a graph break would be an error."""
    return bool(tx.output.root_tx.one_graph or getattr(tx.output.root_tx, "error_on_graph_break", False))
