"""Lists, sets, dictionaries and deques: which one a name refers to, and what a change leaves in it."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.bytecode_transformation import Instruction
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import is_from_local_source
from torch._dynamo.variables import VariableTracker
from torch._dynamo.variables.lists import DequeVariable, SizeVariable, TupleVariable

from dynamo_subclass_fix.torch_api.bytecode import emit_call
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import proved_wrong
from dynamo_subclass_fix.torch_api.guards import guard_together, guard_with
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.sources import is_in_module, value_in
from dynamo_subclass_fix.torch_api.trackers import (
    TRACKS_DEQUES,
    Arguments,
    Keywords,
    Original,
    Translator,
    call_pinned,
    const,
    is_a,
    new_list,
    new_tuple,
    unwrapped,
)
from dynamo_subclass_fix.tracing.inherited.iteration import extend
from dynamo_subclass_fix.tracing.inherited.iterators import is_lazy
from dynamo_subclass_fix.tracing.inherited.loops import ITEMS
from dynamo_subclass_fix.tracing.python.contents import kind_of, snapshot_of
from dynamo_subclass_fix.tracing.python.objects import is_changed
from dynamo_subclass_fix.tracing.state import is_ours, is_ours_to_mend

IN_PLACE = (operator.ior, operator.iand, operator.ixor, operator.isub, operator.imul)


def _may_be_one_module(pair: Arguments) -> bool:
    """A layer that Dynamo specialises on has a second tracker once we trace into it."""
    first, second = pair if type(unwrapped(pair[0])) is variables.UnspecializedNNModuleVariable else pair[::-1]
    is_inlined = type(unwrapped(first)) is variables.UnspecializedNNModuleVariable
    return is_inlined and type(second.realize()) is variables.NNModuleVariable


def compare_identities(tx: Translator, instruction: Instruction) -> bool:
    """Dynamo does not guard the answer of `is`. Older releases compare two lists by their items."""
    pair = tx.stack[-2:]
    if not (all(map(kind_of, pair)) or _may_be_one_module(pair)) or not is_ours_to_mend(tx, compare_identities):
        return False
    first, second = (each.realize() for each in tx.popn(2))
    is_same = first is second
    if not is_same and first.source is not None and second.source is not None:
        is_same = value_in(tx, first.source) is value_in(tx, second.source)
        text = f"two objects are {'one' if is_same else 'not one'}"
        guard_together([first.source, second.source], lambda a, b: (a is b) == is_same, text)
    tx.push(const(is_same != bool(instruction.argval)))
    return True


def operate(original: Original, callee: Any, tx: Translator, args: Arguments, kwargs: Keywords) -> VariableTracker:
    """Older releases answer `|=` or `*=` with a new container, and a size plus a tuple with a tuple."""
    function = callee.fn
    if function is operator.iadd and is_lazy(args[1]) and kind_of(args[0]) and is_ours_to_mend(tx, operate):
        call_pinned(tx, extend, *args)
        return args[0]
    result = original(callee, tx, args, kwargs)
    if function in IN_PLACE and (kind := kind_of(args[0])):
        target = args[0].realize()
        if unwrapped(result) is not target and is_ours_to_mend(tx, operate):
            target.call_method(tx, "clear", [], {})
            target.call_method(tx, "update" if hasattr(kind, "update") else "extend", [result], {})
            return target
    elif function in (operator.add, operator.iadd) and is_a(args[0], SizeVariable) and type(result) is TupleVariable:
        is_size = all(each.realize().python_type() in (int, torch.SymInt) for each in result.items)
        return SizeVariable(list(result.items)) if is_size and is_ours_to_mend(tx, operate) else result
    return result


def copy_slice(original: Original, whole: VariableTracker, index: VariableTracker) -> VariableTracker:
    """Torch 2.4 would slice the list again after the graph, and so lose what is done to the copy."""
    part, tx = original(whole, index), Translator.current_tx()
    is_read_again = is_a(index, variables.SliceVariable) and part.source is not None
    return new_list(tx, vars(part)["items"]) if is_read_again and is_ours_to_mend(tx, copy_slice) else part


def view_dictionary(original: Original, method: Any, tx: Translator, *rest: object) -> VariableTracker:
    """Wraps the call of a method. For `items()` older releases give a tuple, which does not follow the dictionary."""
    view, table = original(method, tx, *rest), unwrapped(method.obj)
    if method.name != "items" or type(view) is not TupleVariable or not kind_of(table):
        return view
    ITEMS.of(tx.output)[id(view)] = view, table
    if tx.next_instruction.opname.startswith("STORE_"):
        before = snapshot_of(tx, [table])
        if proved_wrong(tx, view_dictionary, lambda: is_ours(tx.output) and snapshot_of(tx, [table]) != before):
            break_graph(Cause.PYTHON_STATE, "a dictionary changes while its `items()` are kept")
    return view


def _bound_of(tx: Translator, deque: DequeVariable) -> int | None:
    bound = value_in(tx, deque.source).maxlen
    guard_with(deque.source, lambda found: found.maxlen == bound, lambda place: f"{place}.maxlen == {bound}")
    return bound


def call_deque(original: Original, deque: DequeVariable, tx: Translator, name: str, *rest: object) -> VariableTracker:
    """Dynamo takes a deque from outside to have no `maxlen`."""
    before, result = list(deque.items), original(deque, tx, name, *rest)
    is_same = len(before) == len(deque.items) and all(map(operator.is_, before, deque.items))
    if deque.source is None or (is_same and name != "copy") or not is_ours_to_mend(tx, call_deque):
        return result
    bound = _bound_of(tx, deque)
    excess = 0 if bound is None else max(len(deque.items) - bound, 0)
    if not TRACKS_DEQUES or (excess and name == "insert") or (bound is not None and name == "copy"):
        break_graph(Cause.PYTHON_STATE, f"`{name}` is called on a deque from outside")
    deque.items[:] = deque.items[:bound] if name.endswith("left") else deque.items[excess:]
    return result


def read_bound(tx: Translator, instruction: Instruction) -> bool:
    deque = tx.stack[-1].realize() if instruction.argval == "maxlen" else None
    if not is_a(deque, DequeVariable) or deque.source is None or not is_ours_to_mend(tx, read_bound):
        return False
    tx.stack[-1] = const(_bound_of(tx, deque))
    return True


def rebuild_deque(original: Callable[..., None], deque: DequeVariable, codegen: PyCodegen) -> None:
    """Dynamo would pass the items as so many arguments."""
    if not is_ours(codegen.tx.output):
        return original(deque, codegen)
    return emit_call(codegen, collections.deque, new_tuple(deque.items))


def rebuild_defaultdict(original: Callable[..., None], table: Any, codegen: PyCodegen) -> None:
    """Dynamo would make a plain dictionary."""
    if table.source is not None or not is_ours(codegen.tx.output):
        return original(table, codegen)
    factory = table.default_factory or const(None)
    return emit_call(codegen, collections.defaultdict, factory, functools.partial(original, table, codegen))


def guard_changed_apart(output: OutputGraph) -> None:
    """Dynamo guards that two names of one container stay so, and not that two containers stay two."""
    by_kind: dict[type, Arguments] = collections.defaultdict(list)
    for tracker in output.side_effects.id_to_variable.values():
        if tracker.source is not None and is_from_local_source(tracker.source) and (kind := kind_of(tracker)):
            by_kind[kind] += [] if is_in_module(tracker.source) else [tracker]
    for kind, trackers in by_kind.items():
        changed = [at for at, each in enumerate(trackers) if is_changed(output.root_tx, each)]
        if changed and trackers[1:]:
            text = f"each {kind.__name__} that is changed has one name"
            guard_together([each.source for each in trackers], functools.partial(_are_apart, changed), text)


def _are_apart(changed: list[int], *containers: object) -> bool:
    counts = collections.Counter(map(id, containers))
    return all(counts[id(containers[at])] == 1 for at in changed)
