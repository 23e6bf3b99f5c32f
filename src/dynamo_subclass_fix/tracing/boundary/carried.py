"""Values that the program takes from an instance and only passes on. Dynamo would guard them if it read them."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from torch._dynamo import trace_rules, variables
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables.base import VariableTracker

from dynamo_subclass_fix.torch_api.frames import is_running
from dynamo_subclass_fix.torch_api.trackers import Translator, is_a, is_unrealised, sequence_items, unwrapped
from dynamo_subclass_fix.tracing.state import has_met_a_subclass, is_under_an_instance
from dynamo_subclass_fix.tracing.trackers import Instance


def items_of(tracker: VariableTracker) -> list[VariableTracker]:
    """The values in a list, a tuple or a dict; none for anything else."""
    if is_a(tracker, variables.ConstDictVariable):
        return list(tracker.items.values())
    return sequence_items(tracker) or []


def _holds_unread(output: OutputGraph, trackers: Iterable[VariableTracker]) -> bool:
    waiting, seen = list(trackers), set()
    while waiting:
        tracker = unwrapped(waiting.pop())
        if is_unrealised(tracker) and is_under_an_instance(output, tracker.source):
            return True
        if id(tracker) not in seen:
            seen.add(id(tracker))
            waiting += items_of(tracker)
    return False


def generate_unread(codegen: PyCodegen, tracker: VariableTracker, generate: Callable[[], None]) -> None:
    """Dynamo's `generate` first asks whether the value is a constant, which reads it and all that it holds."""
    if not _holds_unread(codegen.tx.output, [tracker]):
        return generate()
    if is_unrealised(tracker):
        return codegen(tracker.source)
    vars(tracker)["is_python_constant"] = lambda: False
    try:
        return generate()
    finally:
        vars(tracker).pop("is_python_constant", None)


def holds_no_constant(original: Callable[..., bool], tracker: VariableTracker, *args: object) -> bool:
    """Newer releases ask this of each value that they generate, and would walk a whole chain of instances for each."""
    waiting, seen = [tracker], set()
    while waiting:
        if is_a(part := unwrapped(waiting.pop()), Instance):
            return True
        if id(part) not in seen:
            seen.add(id(part))
            waiting += items_of(part)
    return original(tracker, *args)


def keep_closure_unread(
    original: Callable[..., object], function: variables.NestedUserFunctionVariable, *args: object, **kwargs: object
) -> object:
    """Newer releases read the whole closure of a comprehension or a local function, only to look up its file."""
    output = Translator.current_tx().output if function.closure else None
    if output is not None and has_met_a_subclass(output) and is_running(trace_rules.check_verbose):
        cells = map(output.side_effects.load_cell, sequence_items(function.closure) or ())
        if _holds_unread(output, cells):
            raise NotImplementedError("its closure holds values that are only carried")
    return original(function, *args, **kwargs)
