"""The deferred calls of the graph that is being traced."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch._dynamo
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.source import GlobalSource, RandomValueSource
from torch._dynamo.symbolic_convert import InliningGeneratorInstructionTranslator
from torch._dynamo.utils import count_calls
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.iter import IteratorVariable
from torch._guards import Source
from torch.fx import Node

from dynamo_subclass_fix.deferred_output.capture import Camera, CannotDefer, Captured, combine, constant
from dynamo_subclass_fix.deferred_output.old_releases import GENERATORS_ARE_LAZY
from dynamo_subclass_fix.deferred_output.replay import Call, Location, Scratch, replay
from dynamo_subclass_fix.torch_api.bytecode import emit_call, emit_pop
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import Note
from dynamo_subclass_fix.torch_api.frames import frames_of
from dynamo_subclass_fix.torch_api.trackers import pending_writes

_CHECKPOINTS = ("tag_activation_checkpoint", "wrap_activation_checkpoint")


class Script:
    def __init__(self) -> None:
        #: To be made after the graph.
        self.calls: list[Call] = []
        self._leaves: list[Any] = []
        self.leaves_by_call: list[tuple[Any, ...]] = []
        #: For each node of the graph, the index of the first call after it.
        self.next_call: dict[Node, int] = {}
        #: Symbols that Dynamo has written into strings in place of their values.
        self.symbol_names: set[str] = set()
        #: Set while tracing a cached function, whose calls are counted and not filed.
        self.withheld: int | None = None
        #: Progress bars and their iterators, which print when they are dropped.
        self.finalised_when_dropped: list[Any] = []
        self._in_use: list[Any] = []
        #: By the id of a bar from outside: the attributes that were read, and the methods that were deferred.
        self.bar_reads: dict[int, set[str]] = {}
        self.bar_calls: dict[int, set[str]] = {}
        #: Iterators that Dynamo has turned into sequences.
        self.unsized: list[Any] = []
        #: Set when the trace has ended. Dynamo may still run generators then, to close or return them.
        self.has_ended = False

    @staticmethod
    def of(tx: Any) -> Script:
        return SCRIPT.of(tx.output)

    def camera(self, tx: Any, copy_tensors: bool = True) -> Camera:
        return Camera(tx, copy_tensors, self.symbol_names)

    def defer(self, tx: Any, function: Captured, args: Any, kwargs: dict[str, Any], once: bool = False) -> None:
        """File `function(*args, **kwargs)`. With `once`, repeating the call has no effect and its time is no matter."""
        _check_place(tx, once)
        if self.withheld is not None:
            self.withheld += 1
            return

        def capture(camera: Camera) -> Captured:
            return combine(lambda *pair: pair, (function, camera.arguments(args, kwargs)))

        camera = self.camera(tx, copy_tensors=False)
        uncopied = capture(camera)
        needs_graph = not all(isinstance(leaf, Source) for leaf in uncopied.leaves)
        if (needs_graph or camera.saw_tensor) and _regions(tx):
            raise CannotDefer(Cause.OUTPUT_IN_SUBGRAPH, "it shows values of a checkpointed region")
        is_first = (once and not camera.saw_tensor) or count_calls(tx.output.graph) == 0
        is_drawn_later = any(isinstance(leaf, RandomValueSource) for leaf in uncopied.leaves)
        if is_first and not (needs_graph or is_drawn_later or self.calls):
            self._call_before_graph(tx, Call(_bind, uncopied.build, _stack(tx)), uncopied.leaves)
        else:
            self._add(tx, _bind, capture(self.camera(tx)))

    def _add(self, tx: Any, prepare: Callable[..., Any], arguments: Captured, subject: Any = None) -> None:
        """File a call for after the graph. `subject` is the bar or iterator that it acts on."""
        self._finalise_dropped(tx, subject)
        self._append(tx, prepare, arguments)

    def step(self, tx: Any, prepare: Callable[..., Any], arguments: Captured, subject: Any) -> None:
        """File one step in the life of a progress bar."""
        _check_place(tx, once=False)
        if self.withheld is None:
            self._add(tx, prepare, arguments, subject)
        else:
            self.withheld += 1

    @contextlib.contextmanager
    def using(self, operands: Any) -> Iterator[None]:
        """Dynamo takes an instruction's operands off the stack, where they would be taken for dropped."""
        self._in_use.append(operands)
        try:
            yield
        finally:
            self._in_use.pop()

    def _append(self, tx: Any, prepare: Callable[..., Any], arguments: Captured) -> None:
        if not self.calls:
            function = torch._dynamo.disable(functools.partial(replay, self.calls))
            name = tx.output.install_global("__deferred_output", function)
            tx.output.root_tx.debug_locals.append((GlobalSource(name), self._leaves))
        for node in reversed(tx.output.root_tracer.graph.nodes):
            if node in self.next_call or node.op == "placeholder":
                break
            self.next_call[node] = len(self.calls)
        self.calls.append(Call(prepare, arguments.build, _stack(tx)))
        self.leaves_by_call.append(arguments.leaves)
        self._leaves.extend(arguments.leaves)

    @staticmethod
    def _call_before_graph(tx: Any, call: Call, sources: Any) -> None:
        """Nothing precedes it, so it is made at eager's time."""
        codegen = PyCodegen(tx.output.root_tx)
        emit_call(codegen, torch._dynamo.disable(functools.partial(replay, [call])), *sources)
        emit_pop(codegen)
        tx.output.pregraph_bytecode.extend(codegen.get_instructions())

    def _finalise_dropped(self, tx: Any, subject: Any) -> None:
        effects, frames = tx.output.side_effects, list(frames_of(tx))
        unseen = {id(variable): variable for variable in self.finalised_when_dropped}
        for roots in (
            [subject, self._in_use, *(frame.stack for frame in frames)],
            [frame.symbolic_locals for frame in frames],
            [effects.store_attr_mutations, effects.id_to_variable],
        ):
            if unseen:
                VariableTracker.visit(lambda variable: unseen.pop(id(variable), None), roots)
        # Python leaves loops from the innermost outwards, and then releases local variables from the first.
        bars = [variable for variable in unseen.values() if not isinstance(variable, IteratorVariable)]
        loops = [variable for variable in reversed(unseen.values()) if isinstance(variable, IteratorVariable)]
        for variable in (*loops, *bars):
            self.finalised_when_dropped.remove(variable)
            self._append(tx, _drop, constant(variable.key))


SCRIPT = Note("script", Script)


def note_end(original: Callable[..., Any], output: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    script = Script.of(tx)
    script.has_ended = True
    if script.calls:  # With `nested_graph_breaks`, Dynamo makes only the calls of the frame that breaks.
        tx.debug_locals = output.root_tx.debug_locals
    return original(output, tx, *args, **kwargs)


def _bind(scratch: Scratch, call: Any) -> Callable[[], Any]:
    function, (args, kwargs) = call
    return functools.partial(function, *args, **kwargs)


def _drop(scratch: Scratch, key: Any) -> Callable[[], Any]:
    return functools.partial(scratch.pop, key, None)


def _stack(tx: Any) -> tuple[Location, ...]:
    return tuple(Location.at(frame.f_code, frame.lineno, frame.f_globals) for frame in frames_of(tx))


def _regions(tx: Any) -> list[str]:
    """The higher-order operators that are being traced."""
    tracer = tx.output.current_tracer
    if tracer.parent is None:
        return []
    return [str(getattr(target, "__name__", target)) for _, target in tracer.source_fn_stack] or ["a subgraph"]


def _check_place(tx: Any, once: bool) -> None:
    for region in _regions(tx):
        if region not in _CHECKPOINTS:
            raise CannotDefer(Cause.OUTPUT_IN_SUBGRAPH, f"it is inside {region}, which may run it any number of times")
        if not once:
            raise CannotDefer(
                Cause.OUTPUT_IN_SUBGRAPH, "it is inside a checkpointed region, which runs it again in the backward pass"
            )
    in_generator = any(isinstance(frame, InliningGeneratorInstructionTranslator) for frame in frames_of(tx))
    if in_generator and not GENERATORS_ARE_LAZY and not once:
        raise CannotDefer(
            Cause.OUTPUT_IN_GENERATOR, "it is inside a generator, which this torch release runs ahead of its consumer"
        )
    if in_generator and Script.of(tx).has_ended:
        raise CannotDefer(Cause.OUTPUT_IN_GENERATOR, "it is inside a generator that is returned or left unfinished")
    effects = tx.output.side_effects
    if sys in effects and not {"stdout", "stderr"}.isdisjoint(pending_writes(tx, effects[sys])):
        raise CannotDefer(Cause.OUTPUT_REDIRECTED, "the compiled code redirects sys.stdout or sys.stderr")
