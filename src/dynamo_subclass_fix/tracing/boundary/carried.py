"""Values that the program takes from an instance and only passes on. Dynamo would guard them if it read them."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch._dynamo import trace_rules, variables
from torch._dynamo.bytecode_transformation import Instruction
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.misc import AutogradFunctionContextVariable

from dynamo_subclass_fix.torch_api.frames import is_running
from dynamo_subclass_fix.torch_api.guards import guard_type
from dynamo_subclass_fix.torch_api.trackers import (
    Translator,
    const,
    is_a,
    is_unrealised,
    key_wrapper,
    pending_writes,
    sequence_items,
    unrealised_value,
    unwrapped,
)
from dynamo_subclass_fix.tracing.classes import find_in_mro
from dynamo_subclass_fix.tracing.python.contents import constant_of
from dynamo_subclass_fix.tracing.python.objects import is_ordinary_object
from dynamo_subclass_fix.tracing.state import has_met_a_subclass, is_under_an_instance
from dynamo_subclass_fix.tracing.trackers import Instance


def items_of(tracker: VariableTracker) -> list[VariableTracker]:
    """The values in a list, a tuple or a dict; none for anything else."""
    if is_a(tracker, variables.ConstDictVariable):
        return list(tracker.items.values())
    return sequence_items(tracker) or []


def _is_unread(output: OutputGraph, tracker: VariableTracker) -> bool:
    return is_unrealised(tracker) and is_under_an_instance(output, tracker.source)


def _holds_unread(output: OutputGraph, trackers: Iterable[VariableTracker]) -> bool:
    waiting, seen = list(trackers), set()
    while waiting:
        tracker = unwrapped(waiting.pop())
        if _is_unread(output, tracker):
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
    with as_no_constant(tracker):
        return generate()


@contextlib.contextmanager
def as_no_constant(tracker: VariableTracker) -> Iterator[None]:
    vars(tracker)["is_python_constant"] = lambda: False
    try:
        yield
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


def compare_with_none(tx: Translator, instruction: Instruction) -> bool:
    """`name is None` needs the type of a value and no more, so any string may stand in for a value that is there."""
    depth = 2 if instruction.opname == "IS_OP" else 1
    if _is_unread(tx.output, value := tx.stack[-depth]) and (depth == 1 or constant_of(tx.stack[-1]) is None):
        guard_type(value.source)
        tx.stack[-depth] = const(None if unrealised_value(value) is None else "")
    return False


def search_unread(original: Callable[..., bool], table: VariableTracker, key: VariableTracker) -> bool:
    """Wraps the search of a dictionary, in which Dynamo would read the value that it finds."""
    is_name = type(key) is variables.ConstantVariable and type(key.value) is str
    value: Any = vars(table)["items"].get(key_wrapper()(key)) if is_name else None
    return (is_unrealised(value) and _is_unread(Translator.current_tx().output, value)) or original(table, key)


def _stores_plainly(tx: Translator, owner: VariableTracker, name: str) -> bool:
    if not (is_ordinary_object(owner) or is_a(owner, AutogradFunctionContextVariable)):
        return False
    cls = type(owner.value)
    has_own_way = any(find_in_mro(cls, each) is not vars(object)[each] for each in ("__setattr__", "__getattribute__"))
    is_stored = not (has_own_way or inspect.isdatadescriptor(find_in_mro(cls, name)))
    return is_stored and tx.output.side_effects.is_attribute_mutation(owner)


def store_unread(tx: Translator, instruction: Instruction) -> bool:
    """Dynamo would read a value that is only put into an ordinary object, or on the `ctx` of a function."""
    value, name = tx.stack[-2], instruction.argval
    if not (_is_unread(tx.output, value) and _stores_plainly(tx, owner := tx.stack[-1].realize(), name)):
        return False
    tx.output.side_effects.store_attr(owner, name, value)
    tx.popn(2)
    return True


def load_unread(tx: Translator, instruction: Instruction) -> bool:
    """Older releases would read it when it is taken out again."""
    is_method = sys.version_info >= (3, 12) and (instruction.arg or 0) & 1
    if is_method or not has_met_a_subclass(tx.output) or not is_ordinary_object(owner := unwrapped(tx.stack[-1])):
        return False
    value = pending_writes(tx, owner).get(instruction.argval)
    if value is None or not (_is_unread(tx.output, value) and _stores_plainly(tx, owner, instruction.argval)):
        return False
    tx.stack[-1] = value
    return True
