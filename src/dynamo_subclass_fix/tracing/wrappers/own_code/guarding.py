"""Records a wrapper's code wherever the compiler runs it, then guards the graph on what it read, or breaks the graph.

Looking for writes after every operation would take time in proportion to both the graph and the state. So a first pass
looks once, when the graph ends. Only if it finds one is the frame traced again, with care.
"""

from __future__ import annotations

import contextlib
import dis
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables import NewGlobalVariable, PythonModuleVariable
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx import Node

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import Note, has_failed, restart
from dynamo_subclass_fix.torch_api.guards import guard_with
from dynamo_subclass_fix.torch_api.introspection import stored_attributes
from dynamo_subclass_fix.torch_api.memory import written_memory
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.tensors import storages_of, tensors_of
from dynamo_subclass_fix.torch_api.trackers import Translator, is_a, pending_writes
from dynamo_subclass_fix.tracing.classes import is_users_wrapper
from dynamo_subclass_fix.tracing.python.objects import is_changed
from dynamo_subclass_fix.tracing.state import existing_state, state_of
from dynamo_subclass_fix.tracing.wrappers.frames import nested_compilation_off
from dynamo_subclass_fix.tracing.wrappers.inputs import attributes_lost
from dynamo_subclass_fix.tracing.wrappers.own_code.footprint import Footprint
from dynamo_subclass_fix.tracing.wrappers.own_code.places import CONTAINERS
from dynamo_subclass_fix.tracing.wrappers.own_code.recording import CodeRecorder, Unrepeatable
from dynamo_subclass_fix.tracing.wrappers.snapshots import objects_within

Result = TypeVar("Result")
FORWARD: Note[CodeRecorder] = Note("forward code of wrappers", CodeRecorder)
BACKWARD: Note[CodeRecorder] = Note("backward code of wrappers", CodeRecorder)
#: Marks a node whose handlers have been recorded.
RUN = "dynamo_subclass_fix: run"
#: The key under which a pass over a frame asks for a careful one.
_CAREFUL = object()


def run_node(tx: Translator, node: Node, cls: type, run: Callable[[], Result]) -> Result:
    recorder, origins = recorder_of(tx.output), state_of(tx.output).metadata_origins
    footprint, is_careful = recorder.footprint, has_failed(tx, _CAREFUL)
    node.meta[RUN] = True
    footprint.reach(cls)
    footprint.use_names([node.target] if isinstance(node.target, str) else [])
    for operand in tensors_of(*node.all_input_nodes):
        footprint.reach(operand)
    for argument in getattr(node.target, "fixed_arguments", ()):
        footprint.reach(argument, is_guarded=id(argument) not in origins and type(argument) is not tuple)
    try:
        with real_tensors_allowed(tx.output.fake_mode), nested_compilation_off():
            result = recorder.run(run)
    except Unrepeatable as error:
        break_graph(Cause.WRAPPER_EFFECT, f"the code of a {cls.__name__} {error}")
    if is_careful and (objection := next(_objections(tx.output, recorder), None)):
        footprint.undo()
        break_graph(objection[0], f"the code of a {cls.__name__} {objection[1]}")
    return result


@contextlib.contextmanager
def real_tensors_allowed(mode: Any) -> Iterator[None]:
    """The recorder sees each one that an operator is given, and has it guarded."""
    before, mode.allow_non_fake_inputs = mode.allow_non_fake_inputs, True
    try:
        yield
    finally:
        mode.allow_non_fake_inputs = before


def _objections(output: OutputGraph, recorder: CodeRecorder) -> Iterator[tuple[Cause, str]]:
    footprint = recorder.footprint
    for place in footprint.changes():
        yield Cause.WRAPPER_EFFECT, f"changes `{place.label}`"
    for what in unseen_writes(output, footprint):
        yield Cause.WRAPPER_READS_CHANGE, f"reads {what}, which the compiled code has changed"
    if footprint.tensors and (written := written_memory(output.root_tracer.graph, recorder.written)):
        constants = {storage for tensor in footprint.tensors.values() for storage in storages_of(tensor)}
        for node in output.root_tracer.graph.nodes:
            is_written = node.op == "placeholder" and any(storages_of(fake) & written for fake in tensors_of(node))
            if is_written and storages_of(node.meta["grapharg"].example) & constants:
                yield Cause.WRAPPER_READS_CHANGE, "reads a tensor that the compiled code has written to"
    for name in attributes_lost(output, footprint.names):
        yield Cause.WRAPPER_UNFLATTENED, f"reads `{name}`, which `__tensor_flatten__` leaves out"


def unseen_writes(output: OutputGraph, footprint: Footprint) -> Iterator[str]:
    """Dynamo makes the program's writes only after the graph, so the wrapper's code has not seen them."""
    tx, effects = output.root_tx, output.side_effects
    state = existing_state(output)
    wrappers = {id(real): fake for real, fake in state.wrapper_inputs.values()} if state else {}
    for key, tracker in effects.id_to_variable.items():
        value, is_guarded = (
            (footprint.keyed[key], True) if key in footprint.keyed else footprint.reached.get(key, (None, False))
        )
        if is_guarded and isinstance(value, CONTAINERS):
            yield from [f"a {type(value).__name__}"] if is_changed(tx, tracker) else []
        elif is_guarded or value is None:
            is_scope = is_a(tracker, (NewGlobalVariable, PythonModuleVariable))
            names = footprint.variables if is_scope else set()
            names = {*names, *footprint.names, "cell_contents"} if is_guarded else names
            if key in wrappers:  # A write to what the fake holds is made on the fake too.
                names = footprint.names - vars(wrappers[key]).keys()
            if names:
                yield from (
                    f"`{name}`" for name in pending_writes(tx, tracker) if name in names or key in footprint.open
                )
    # Older releases keep the frame's own closure among its locals.
    stores = (step.argval for step in dis.get_instructions(tx.f_code) if step.opname == "STORE_DEREF")
    yield from (f"`{name}`" for name in stores if name in tx.f_code.co_freevars and name in footprint.variables)


def end_graph(original: Callable[..., Result], output: OutputGraph, *args: object, **kwargs: object) -> Result:
    """The backend runs within `original`, and guards can still be added after it."""
    if (recorder := FORWARD.peek(output)) is None:
        return original(output, *args, **kwargs)
    if not has_failed(output.root_tx, _CAREFUL) and next(_objections(output, recorder), None):
        restart(output.root_tx, [_CAREFUL], "a wrapper subclass's code has an effect, or misses one")
    result = original(output, *args, **kwargs)
    undo(output)  # The backend has rebuilt wrappers, which eager does not.
    for each in filter(None, (recorder, BACKWARD.peek(output))):
        _guard(output, each.footprint.guard())
    return result


def _guard(output: OutputGraph, is_unchanged: Callable[[], bool]) -> None:
    source = output.root_tx.import_source("builtins")
    guard_with(source, lambda _: is_unchanged(), lambda _: "what a wrapper subclass's own code reads is unchanged")


def undo(output: OutputGraph) -> None:
    for recorder in filter(None, (BACKWARD.peek(output), FORWARD.peek(output))):
        recorder.footprint.undo()


def _forget(output: OutputGraph) -> None:
    """Dynamo's graph object lives until the next collection, and must not keep the user's objects that long."""
    for note in (FORWARD, BACKWARD):
        note.set(output, CodeRecorder())


def recorder_of(output: OutputGraph) -> CodeRecorder:
    if FORWARD.peek(output) is None:
        output.add_cleanup_hook(lambda: undo(output))  # A restart would find the writes of this pass.
        state_of(output).last_steps.append(lambda: _forget(output))
        FORWARD.of(output).written = state_of(output).written_by_wrappers
    return FORWARD.of(output)


def names_used(output: OutputGraph) -> frozenset[str]:
    recorders = filter(None, (FORWARD.peek(output), BACKWARD.peek(output)))
    return frozenset().union(*(recorder.footprint.names for recorder in recorders))


def existing_objects(output: OutputGraph) -> dict[int, object]:
    """Those that were there before the call, or stand for one of the program's. Each is held, or its id is reused."""
    state, reached = state_of(output), FORWARD.of(output).footprint.reached
    held = [stored_attributes(real) for real, _ in state.wrapper_inputs.values()]
    given = objects_within([held, [value for value, _ in state.metadata_origins.values()]])
    return {
        **{id(value): value for value in given},
        **FORWARD.of(output).footprint.keyed,
        **{key: value for key, (value, is_guarded) in reached.items() if is_guarded},
    }


def recording_backward(output: OutputGraph, compile: Callable[[], Result]) -> Result:
    """Recording all of the backend would add two thirds to its time, and its forward pass repeats Dynamo's."""
    thread, seams, is_recording = threading.get_ident(), Seams(), False

    def run_backward(original: Callable[..., object], *args: object, **kwargs: object) -> object:
        nonlocal is_recording
        if is_recording or threading.get_ident() != thread:
            return original(*args, **kwargs)
        recorder, cls = BACKWARD.of(output), next(filter(is_users_wrapper, state_of(output).classes), torch.Tensor)
        undo(output)
        recorder.footprint.guards_settings = False
        for fake in tensors_of(*output.root_tracer.graph.nodes):
            recorder.footprint.reach(fake)
        is_recording = True
        try:
            result = recorder.run(lambda: original(*args, **kwargs))
            for place in recorder.footprint.changes():
                raise Unrepeatable(f"changes `{place.label}`")
            return result
        except Unrepeatable as error:
            break_graph(Cause.WRAPPER_EFFECT, f"in the backward pass, the code of a {cls.__name__} {error}")
        finally:
            is_recording = False

    def run_operator(original: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        return (
            BACKWARD.of(output).run_operator(original, *args, **kwargs) if is_recording else original(*args, **kwargs)
        )

    seams.wrap(torch.autograd, "_engine_run_backward", run_backward)
    if sys.version_info < (3, 12):  # Later Pythons prepare all code anew whenever tracing is switched.
        seams.wrap(FunctionalTensorMode, "__torch_dispatch__", run_operator)
    seams.commit()
    try:
        return compile()
    finally:
        seams.revert()
