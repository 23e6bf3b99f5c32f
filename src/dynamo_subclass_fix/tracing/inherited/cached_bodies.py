"""What the body of a cached function does, which tells whether it may be run for real while the graph is traced."""

from __future__ import annotations

from collections.abc import Callable

from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import VariableTracker

from dynamo_subclass_fix.torch_api.compilation import OUTPUT_CALLS
from dynamo_subclass_fix.torch_api.targets import memory_written_by, new_nodes
from dynamo_subclass_fix.torch_api.tensors import memory_of
from dynamo_subclass_fix.torch_api.trackers import Arguments, Translator, is_a, is_unrealised, pending_writes, unwrapped
from dynamo_subclass_fix.tracing.backward.lookups import cell_of, is_set_behind_its_cell, receiver_of, source_of_cell
from dynamo_subclass_fix.tracing.python.objects import is_changed
from dynamo_subclass_fix.tracing.state import existing_state
from dynamo_subclass_fix.tracing.trackers import Instance
from dynamo_subclass_fix.tracing.watching import noting_draws, watching


class Body:
    """Making one traces the body."""

    def __init__(self, tx: Translator, trace: Callable[[], VariableTracker]) -> None:
        #: Whether it looks up something that the compiled code has changed, which a real run would not see.
        self.reads_a_change = False
        #: A real run would be told that the compiler is at work, and eager would then be given that result.
        self.asks_for_the_compiler = False
        outer_writes = tx.output.side_effects.store_attr_mutations.items()
        self._assigned = {name for owner, writes in outer_writes if owner.source is not None for name in writes}
        changed: Arguments = []

        def note_change(check: Callable[..., object], effects: SideEffects, item: VariableTracker) -> object:
            changed.append(item)
            return check(effects, item)

        python_draws, output_calls = len(tx.output.random_calls), OUTPUT_CALLS.of(tx.output)
        graph = tx.output.current_tracer.graph
        noting_changes = watching(SideEffects, "check_allowed_side_effect", note_change)
        noting_steps = watching(InstructionTranslatorBase, "step", self._note_step)
        with new_nodes(graph) as nodes, noting_draws(tx) as draws, noting_changes, noting_steps:
            self.result = trace()
        own = {node for node in nodes if node.op.startswith("call_")}
        #: The nodes from outside that it computes with.
        self.operands = [each for node in own for each in node.all_input_nodes if each not in own]
        self.emits_output = OUTPUT_CALLS.of(tx.output) > output_calls
        #: A clause that names its effect, if it has one.
        self.effect: str | None = None
        memory = memory_of(*self.operands)
        if any(draws) or len(tx.output.random_calls) > python_draws:
            self.effect = "draws random numbers"
        elif any(each.source is not None for each in changed) or memory_written_by(own) & memory:
            self.effect = "changes something outside it"
        elif memory:
            state = existing_state(tx.output)
            is_written = memory & memory_written_by(tx.output.root_tracer.graph.nodes)
            self.reads_a_change |= bool(is_written or (state and state.reassigned))

    def _note_step(self, original: Callable[[Translator], object], tx: Translator) -> object:
        before, outcome = list(tx.stack), original(tx)
        opname, name = tx.current_instruction.opname, tx.current_instruction.argval
        if opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD"):
            holder = None if opname == "LOAD_GLOBAL" else unwrapped(before[-1])
            self.asks_for_the_compiler |= name.endswith("_compiling")
            self.reads_a_change |= name in self._assigned or (is_a(holder, Instance) and _has_writes(holder, name))
        elif opname == "LOAD_DEREF":
            self.reads_a_change |= _is_variable_set(tx, name)
        elif not opname.startswith(("LOAD_", "STORE_")):
            taken = before[max(min(len(before), len(tx.stack)) - 1, 0) :]
            operands = (receiver_of(unwrapped(each)) for each in taken if each is not None)
            self.reads_a_change |= any(_is_changed_outside(tx, each) for each in operands)
        return outcome


def _has_writes(instance: Instance, name: str) -> bool:
    return instance.real is not None and (name in instance.entries or instance.namespace is not None)


def _is_variable_set(tx: Translator, name: str) -> bool:
    if (cell := cell_of(tx, name)) is None:
        return is_set_behind_its_cell(tx, name, tx.stack[-1])
    return name in tx.f_code.co_freevars and source_of_cell(cell) is not None and bool(pending_writes(tx, cell))


def _is_changed_outside(tx: Translator, tracker: VariableTracker) -> bool:
    return tracker.source is not None and not is_unrealised(tracker) and is_changed(tx, tracker)
