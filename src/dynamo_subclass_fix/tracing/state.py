"""What we remember while one graph is traced."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor
from torch._dynamo.code_context import code_context
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._dynamo.source import Source
from torch._dynamo.utils import ExactWeakKeyDictionary
from torch._dynamo.variables import VariableTracker
from torch.fx import Node

from dynamo_subclass_fix.torch_api.compilation import HAS_ENDED, Note, has_failed, is_fullgraph, proved_wrong, restart
from dynamo_subclass_fix.torch_api.frames import frames_of
from dynamo_subclass_fix.torch_api.memory import forget_false_writes
from dynamo_subclass_fix.torch_api.sources import chain_of
from dynamo_subclass_fix.torch_api.trackers import Translator
from dynamo_subclass_fix.tracing.backward.assumptions import Assumptions

if TYPE_CHECKING:
    from dynamo_subclass_fix.tracing.boundary.journal import Journal
    from dynamo_subclass_fix.tracing.python.class_lookup import NamespaceGuard
    from dynamo_subclass_fix.tracing.trackers import Instance


class Scope:
    """A context manager that may nest, and is true while it is entered."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1

    def __bool__(self) -> bool:
        return self.depth > 0


class GraphState:
    def __init__(self) -> None:
        #: The tracker of each subclass instance that entered the graph, by the id of the object.
        self.inputs: dict[int, Instance] = {}
        #: By id, the plain tensors that torch was shown in their place, each with the instance that it hides.
        self.stand_ins: dict[int, tuple[Tensor, Tensor]] = {}
        #: The stand-in of each instance, by the id of the instance.
        self.stand_in_of: dict[int, Tensor] = {}
        #: The subclasses that the graph has met, in that order.
        self.classes: dict[type, None] = {}
        self.input_sources: set[Source] = set()
        #: Graph nodes that hold an instance whose class affects computation, and the class.
        self.owned_nodes: dict[Node, type] = {}
        #: Entered while stock Dynamo works on plain tensors in place of instances.
        self.on_plain = Scope()
        self.class_guards: dict[type, NamespaceGuard] = {}
        self.class_writes: dict[tuple[type, str], VariableTracker | None] = {}
        self.journal: Journal | None = None
        #: Which of "backward" and "grad" the program has used, on an input in the second case.
        self.gradient_uses: set[str] = set()
        #: How many instances the traced code has made.
        self.instances_made = 0
        #: Whether an override has answered with an instance, so that the loss may be one.
        self.class_spreads = False
        #: By id, the inputs whose `.data` is assigned, and those that a custom operator is given.
        self.reassigned: set[int] = set()
        self.given_to_operators: set[int] = set()
        #: By id, the bases of the views that an `autograd.Function` has made, to which autograd records no write.
        self.viewed_by_functions: dict[int, Tensor] = {}
        #: By id, the fakes of the instances that eager makes as views under `no_grad()`, with the same effect.
        self.viewed_without_grad: dict[int, Tensor] = {}
        #: What must still hold when the backward pass starts.
        self.assumptions = Assumptions()
        self.guards_modes = self.has_wrappers = self.returns_trainable_wrapper = False
        #: Each wrapper that entered the graph, with its fake, by its source.
        self.wrapper_inputs: dict[Source, tuple[Tensor, Tensor]] = {}
        #: By id, each metadata object on a fake wrapper, and the tracker of the program's object that it stands for.
        self.metadata_origins: dict[int, tuple[object, VariableTracker]] = {}
        #: The node of each wrapper whose inner tensor is an input too, by the wrapper's source and that tensor's name.
        self.inner_inputs: dict[tuple[Source, str], Node] = {}
        #: The fake memory that the code of wrappers has written to, which no version counts.
        self.written_by_wrappers: set[int] = set()
        #: What to do once the frame is compiled and its guards are built, or has failed.
        self.last_steps: list[Callable[[], None]] = []
        #: Entered while a wrapper's own method, or its own `__torch_function__`, is inlined.
        self.in_wrapper_method, self.in_wrapper_override = Scope(), Scope()


_STATE = Note("subclasses", GraphState)
#: None while the program has shown no subclass.
existing_state = _STATE.peek


class Pass(NamedTuple):
    """One pass over a frame, in which a subclass was met."""

    output: OutputGraph
    state: GraphState
    is_fullgraph: bool


#: Whether the graph is made to be exported, and so will be given plain tensors alone.
IS_FOR_EXPORT = ContextVar("is for export", default=False)
#: Such a trace runs under `no_grad()`, so its graph does not show where the model itself stops gradients.
SWITCHES_GRAD_MODE = Note("switches grad mode", bool)
#: Those of the frame that this thread is compiling.
PASSES: ContextVar[list[Pass] | None] = ContextVar("passes", default=None)


def state_of(output: OutputGraph) -> GraphState:
    if (state := _STATE.peek(output)) is None:
        state = _STATE.set(output, GraphState())
        forget_false_writes(output.root_tracer.graph)
        if (passes := PASSES.get()) is not None:
            passes.append(Pass(output, state, is_fullgraph(output.root_tx)))
    return state


def has_met_a_subclass(output: OutputGraph) -> bool:
    return _STATE.key in output.__dict__  # Every compilation asks this at nearly every instruction.


#: The functions, as they are written, in which a graph has met an instance, each with weak references to the classes.
_WITH_INSTANCES = ExactWeakKeyDictionary()
_ADOPTED = "dynamo_subclass_fix: adopted"
_WAS_ASKED = Note("was taken for a graph without a subclass", bool)


def _as_written(code: CodeType) -> CodeType:
    resumed = ContinueExecutionCache.generated_code_metadata.get(code)
    return code if resumed is None else resumed.code


def classes_met_before(code: CodeType) -> list[type]:
    """For code that continues a function after a break, the subclasses that an earlier graph of it has met."""
    written = _as_written(code)
    references = () if written is code else _WITH_INSTANCES.get(written, ())
    return [cls for reference in references if (cls := reference()) is not None]


def follows_an_instance(output: OutputGraph) -> bool:
    """Whether this graph has met one, has ended just before one, or continues a function after such a graph."""
    state = existing_state(output)
    if state is not None and (state.inputs or state.instances_made):
        return True
    # Any sooner, this pass could take another path than the one that Dynamo has logged.
    if HAS_ENDED.peek(output) and any(each.state.inputs or each.state.instances_made for each in PASSES.get() or ()):
        return True
    return (code := _as_written(output.root_tx.f_code)) is not output.root_tx.f_code and code in _WITH_INSTANCES


def is_ours(output: OutputGraph) -> bool:
    """Whether this graph is beside a subclass. Any other is left as torch alone would compile it."""
    if has_met_a_subclass(output) or follows_an_instance(output):
        return True
    code = _as_written(output.root_tx.f_code)
    return code_context.has_context(code) and _ADOPTED in code_context.get_context(code)


def is_ours_by_the_end(tx: Translator, topic: object) -> bool:
    """The same, for a subclass that the graph may meet only later."""
    if is_ours(tx.output) or has_failed(tx, _WAS_ASKED):
        return True
    _WAS_ASKED.set(tx.output, True)
    return proved_wrong(tx, topic, lambda: is_ours(tx.output))


def start_over_if_ours(original: Callable[..., None], tx: Translator, *args: object, **kwargs: object) -> None:
    """Wraps each call. A wrong answer above means a second pass, so the first need not go on to the end."""
    if _WAS_ASKED.peek(tx.output) and has_met_a_subclass(tx.output):
        restart(tx, [_WAS_ASKED], "a subclass has appeared")
    original(tx, *args, **kwargs)


def is_ours_to_mend(tx: Translator, topic: object) -> bool:
    """For a fault of Dynamo's. After a break it compiles the functions that it was inlining, which need that too."""
    if not is_ours_by_the_end(tx, topic):
        return False
    for frame in frames_of(tx):
        code_context.get_context(_as_written(frame.f_code))[_ADOPTED] = True
    return True


def recall_earlier_passes(output: OutputGraph) -> None:
    """Call this when the graph ends, which may be just before a subclass that an earlier pass has broken at."""
    for earlier in [each.state for each in PASSES.get() or () if each.output is not output]:
        state_of(output).classes.update(earlier.classes)


def clean_up(original: Callable[..., None], output: OutputGraph) -> None:
    """Dynamo's graph object lives until the next collection, so drop the user's tensors. Guards are built later."""
    if (state := existing_state(output)) is not None:
        if follows_an_instance(output):
            code = output.root_tx.f_code
            _WITH_INSTANCES[_as_written(code)] = [weakref.ref(cls) for cls in state.classes or classes_met_before(code)]
        _STATE.set(output, GraphState()).returns_trainable_wrapper = state.returns_trainable_wrapper
    original(output)


def is_under_an_instance(output: OutputGraph, source: Source | None) -> bool:
    """Whether the source leads through an instance that entered the graph."""
    state = existing_state(output)
    return state is not None and not state.input_sources.isdisjoint(chain_of(source))
