"""Lets traced code ask plain Python about a value, through Dynamo's `comptime` hook. It patches nothing."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

from torch._dynamo import guards, variables
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.exc import Unsupported
from torch._dynamo.source import GlobalSource, Source, is_constant_source
from torch._dynamo.variables import VariableTracker
from torch._dynamo.variables.builder import VariableBuilder, wrap_fx_proxy

from dynamo_subclass_fix.torch_api.compilation import Note
from dynamo_subclass_fix.torch_api.frames import frames_of, is_dynamo_tracing, recorded_so_far
from dynamo_subclass_fix.torch_api.sources import value_of
from dynamo_subclass_fix.torch_api.trackers import Translator, const, new_tuple, pin

#: A literal, a class, or a tuple of them.
Answer = TypeVar("Answer")
#: What `Asked.value` gives for an object that the compiled code itself makes.
NOT_YET_MADE = object()
_SERIAL_NUMBERS = Note("serial numbers", lambda: itertools.count(1))


class Asked:
    """A value that a question is about."""

    #: None unless Dynamo is tracing.
    translator: Translator | None = None

    def __init__(self, value: object) -> None:
        self._value = value

    def python_type(self) -> type:
        return type(self._value)

    def value(self) -> Any:
        return self._value

    def pin(self) -> None:
        """Make the compiled code valid for this very object only."""

    def serial_number(self) -> int:
        """A number that no earlier question in this graph was given."""
        return -recorded_so_far()

    def kept(self, value: object) -> object:
        """An answer that is this very object, which then lives as long as the compiled code."""
        return value

    def enclosures(self) -> list[str] | None:
        """The higher-order operators that the traced code is in, and "backward". None unless Dynamo is tracing."""
        return None

    def call_in_outermost_graph(self, function: Callable[..., object], *literals: object) -> object:
        return function(*literals)


class _TracedAsked(Asked):
    def __init__(self, tx: Translator, tracker: VariableTracker) -> None:
        self.translator, self._output = tx, tx.output
        self._tracker = tracker.realize() if hasattr(tracker, "realize") else tracker
        if not hasattr(guards, "install_guard"):  # 2.1 keeps guards on trackers until the graph uses them.
            self._output.guards.update(self._tracker.guards)  # type: ignore[attr-defined]

    def python_type(self) -> type:
        try:
            return self._tracker.python_type()
        except (NotImplementedError, Unsupported):
            return type(self._tracker.as_python_constant()) if self._tracker.is_python_constant() else object

    def value(self) -> Any:
        source = self._source()
        if source is None:
            return self._tracker.as_python_constant() if self._tracker.is_python_constant() else NOT_YET_MADE
        return value_of(source, self._output.local_scope, self._output.global_scope)

    def pin(self) -> None:
        source = self._source()
        if source is not None:
            install = getattr(guards, "install_guard", None) or self._output.guards.add
            install(source.make_guard(guards.GuardBuilder.ID_MATCH))

    def serial_number(self) -> int:
        return next(_SERIAL_NUMBERS.of(self._output))

    def kept(self, value: object) -> object:
        if hasattr(self._output, "install_global_by_id"):
            return VariableBuilder(self.translator, pin(self.translator, value))(value)  # type: ignore[arg-type]
        name = f"__dynamo_subclass_fix_{id(value)}"
        self._output.global_scope[name] = value  # Older releases cannot take it away again.
        return VariableBuilder(self.translator, GlobalSource(name))(value)

    def enclosures(self) -> list[str]:
        tracer = self._output.current_tracer
        stack = getattr(tracer, "source_fn_stack", [] if tracer.parent is None else [(None, "a subgraph")])
        found = [str(getattr(target, "__name__", target)) for _, target in stack]
        is_backward = found and any(frame.f_code.co_name == "backward" for frame in frames_of(self.translator))
        return [*found, "backward"] if is_backward else found

    def call_in_outermost_graph(self, function: Callable[..., object], *literals: object) -> object:
        return wrap_fx_proxy(
            self.translator, self._output.root_tracer.create_proxy("call_function", function, literals, {})
        )

    def _source(self) -> Source | None:
        source: Any = self._tracker.source
        if source is None or is_constant_source(source):  # What `assume_constant_result` gave is not in the frame.
            return None
        return source.base if type(source).__name__ == "NumpyTensorSource" else source


def ask(question: Callable[..., Answer], asked: object, details: tuple[object, ...] = ()) -> Answer:
    """`question(Asked(asked), *details)`. Under Dynamo it runs while tracing, and its answer is a constant."""
    if not is_dynamo_tracing():
        return question(Asked(asked), *details)
    answer: Any = None
    comptime(_answer)
    return answer


def translator_of(context: ComptimeContext) -> Translator:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator()


def _answer(context: ComptimeContext) -> None:
    tx = translator_of(context)
    names: dict[str, Any] = tx.symbolic_locals
    asked = _TracedAsked(tx, names["asked"])
    names["answer"] = _constant(names["question"].get_function()(asked, *names["details"].as_python_constant()))


def _constant(value: object) -> VariableTracker:
    if isinstance(value, VariableTracker):
        return value
    if isinstance(value, tuple):
        return new_tuple(map(_constant, value))
    return variables.UserDefinedClassVariable(value) if isinstance(value, type) else const(value)
