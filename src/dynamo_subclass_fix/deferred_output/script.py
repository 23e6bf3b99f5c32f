"""The deferred calls of the graph that is being traced."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch._dynamo
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import GlobalSource, RandomValueSource, Source
from torch._dynamo.symbolic_convert import InliningGeneratorInstructionTranslator
from torch._dynamo.utils import count_calls
from torch._dynamo.variables import VariableTracker
from torch._dynamo.variables.iter import IteratorVariable
from torch.fx import Node

from dynamo_subclass_fix.deferred_output.calls import CallSite, CannotDefer
from dynamo_subclass_fix.deferred_output.capture import Camera, Captured, Leaf, as_tuple
from dynamo_subclass_fix.deferred_output.old_releases import GENERATORS_ARE_LAZY
from dynamo_subclass_fix.deferred_output.replay import Action, Call, Location, Scratch, replay
from dynamo_subclass_fix.torch_api.bytecode import emit_call, emit_pop
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import OUTPUT_CALLS, Note
from dynamo_subclass_fix.torch_api.frames import frames_of
from dynamo_subclass_fix.torch_api.trackers import Arguments, Translator, const, pending_writes

_CHECKPOINTS = ("tag_activation_checkpoint", "wrap_activation_checkpoint")


class Script:
    def __init__(self) -> None:
        #: To be made after the graph.
        self.calls: list[Call] = []
        self._leaves: list[Leaf] = []
        self.leaves_by_call: list[tuple[Leaf, ...]] = []
        #: For each node of the graph, the index of the first call after it.
        self.next_call: dict[Node, int] = {}
        #: Symbols that Dynamo has written into strings in place of their values.
        self.symbol_names: set[str] = set()
        #: Set while tracing a cached function, whose calls are counted and not filed.
        self.withheld: int | None = None
        #: Progress bars and their iterators, which print when they are dropped.
        self.finalised_when_dropped: list[Any] = []
        self._in_use: list[object] = []
        #: By the id of a bar from outside: the attributes that were read, and the methods that were deferred.
        self.bar_reads: dict[int, set[str]] = {}
        self.bar_calls: dict[int, set[str]] = {}
        #: Iterators that Dynamo has turned into sequences.
        self.unsized: Arguments = []
        #: Set when the trace has ended. Dynamo may still run generators then, to close or return them.
        self.has_ended = False

    @staticmethod
    def of(tx: Translator) -> Script:
        return SCRIPT.of(tx.output)

    def file_call(self, function: Captured, site: CallSite, once: bool) -> None:
        tx, args, kwargs = site
        if not self._admits(tx, once):
            return
        camera = camera_for(tx, copy_tensors=False)
        uncopied = as_tuple(function, *camera.arguments(args, kwargs))
        needs_graph = not all(isinstance(leaf, Source) for leaf in uncopied.leaves)
        if (needs_graph or camera.saw_tensor) and _regions(tx):
            raise CannotDefer(Cause.OUTPUT_IN_SUBGRAPH, "it shows values of a checkpointed region")
        is_first = (once and not camera.saw_tensor) or count_calls(tx.output.graph) == 0
        is_drawn_later = any(isinstance(leaf, RandomValueSource) for leaf in uncopied.leaves)
        if is_first and not (needs_graph or is_drawn_later or self.calls):
            # Nothing precedes it, so it is made before the graph, at eager's time.
            call, codegen = Call(_bind, uncopied.build, _stack(tx)), PyCodegen(tx.output.root_tx)
            emit_call(codegen, torch._dynamo.disable(functools.partial(replay, [call])), *uncopied.leaves)
            emit_pop(codegen)
            tx.output.pregraph_bytecode.extend(codegen.get_instructions())
        else:
            copied = camera_for(tx).arguments(args, kwargs)
            self._finalise_dropped(tx, None)
            self._append(tx, _bind, function, *copied)

    def file_step(self, tx: Translator, subject: object, prepare: Callable[..., Action], *parts: Captured) -> None:
        """File one step in the life of `subject`, which is a progress bar or its iterator."""
        if self._admits(tx, once=False):
            self._finalise_dropped(tx, subject)
            self._append(tx, prepare, *parts)

    def _admits(self, tx: Translator, once: bool) -> bool:
        _check_place(tx, once)
        OUTPUT_CALLS.set(tx.output, OUTPUT_CALLS.of(tx.output) + 1)
        if self.withheld is not None:
            self.withheld += 1
        return self.withheld is None

    @contextlib.contextmanager
    def using(self, operands: object) -> Iterator[None]:
        """Dynamo takes an instruction's operands off the stack, where they would be taken for dropped."""
        self._in_use.append(operands)
        try:
            yield
        finally:
            self._in_use.pop()

    def _append(self, tx: Translator, prepare: Callable[..., Action], *parts: Captured) -> None:
        arguments = as_tuple(*parts)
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

    def _finalise_dropped(self, tx: Translator, subject: object) -> None:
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
        loops = [unseen.pop(key) for key in reversed(list(unseen)) if isinstance(unseen[key], IteratorVariable)]
        for dropped in (*loops, *unseen.values()):
            self.finalised_when_dropped.remove(dropped)
            self._append(tx, _drop, dropped.key)


SCRIPT = Note("script", Script)


def camera_for(tx: Translator, copy_tensors: bool = True) -> Camera:
    return Camera(tx, copy_tensors, Script.of(tx).symbol_names)


def defer(function: Captured, site: CallSite, once: bool = False) -> VariableTracker:
    """File a call, whose result is None. With `once`, repeating it has no effect and its time is no matter."""
    Script.of(site.tx).file_call(function, site, once)
    return const(None)


def note_end(original: Callable[..., object], output: OutputGraph, tx: Translator, *args: Any, **kwargs: Any) -> object:
    script = Script.of(tx)
    script.has_ended = True
    if script.calls:  # With `nested_graph_breaks`, Dynamo makes only the calls of the frame that breaks.
        tx.debug_locals = output.root_tx.debug_locals
    return original(output, tx, *args, **kwargs)


def _bind(scratch: Scratch, function: Callable[..., object], args: tuple, kwargs: dict) -> Action:
    return functools.partial(function, *args, **kwargs)


def _drop(scratch: Scratch, key: object) -> Action:
    return functools.partial(scratch.pop, key, None)


def _stack(tx: Translator) -> tuple[Location, ...]:
    return tuple(Location.at(frame.f_code, frame.lineno, frame.f_globals) for frame in frames_of(tx))


def _regions(tx: Translator) -> list[str]:
    """The higher-order operators that are being traced."""
    tracer = tx.output.current_tracer
    if tracer.parent is None:
        return []
    return [str(getattr(target, "__name__", target)) for _, target in tracer.source_fn_stack] or ["a subgraph"]


def _check_place(tx: Translator, once: bool) -> None:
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
