"""What trackers hold and lead to, found without a guard on any of it."""

from __future__ import annotations

import collections

from torch._dynamo.variables import ConstantVariable, ConstDictVariable, TensorVariable, TupleVariable, VariableTracker
from torch._dynamo.variables.builder import SetVariable
from torch._dynamo.variables.lists import BaseListVariable
from torch._dynamo.variables.misc import AutogradFunctionContextVariable

from dynamo_subclass_fix.torch_api.compilation import Note
from dynamo_subclass_fix.torch_api.tensors import times_written
from dynamo_subclass_fix.torch_api.trackers import (
    Arguments,
    Translator,
    dict_items,
    is_a,
    is_unrealised,
    pending_writes,
    unread_type,
    unrealised_value,
    unwrapped,
)
from dynamo_subclass_fix.tracing.python.objects import stored_values

_MUTABLE = (list, set, dict, collections.OrderedDict, collections.defaultdict, collections.deque)
_UNKNOWN = object()
_HELD: Note[set[int]] = Note("ids of what outlives the graph", set)


def is_container(tracker: VariableTracker) -> bool:
    return is_a(tracker, (BaseListVariable, ConstDictVariable, SetVariable)) and not is_a(tracker, TupleVariable)


def items_in(container: VariableTracker, key: object = None) -> list[VariableTracker | None]:
    """All of them, if the key is None."""
    if isinstance(vars(container)["items"], dict):
        pairs = (pair for pair in dict_items(container) if key is None or constant_of(pair[0]) == key)
        return [part for pair in pairs for part in pair]
    items = vars(container)["items"]
    return list(items[key : key + 1 or None] if isinstance(key, int) else items)


def constant_of(tracker: VariableTracker | None) -> object:
    """That of a constant, without a guard on it."""
    if tracker is None:
        return _UNKNOWN
    if is_unrealised(tracker := unwrapped(tracker)):
        return unrealised_value(tracker)
    return tracker.value if is_a(tracker, ConstantVariable) else _UNKNOWN


def within_reach(tx: Translator, roots: Arguments) -> dict[int, VariableTracker]:
    """By id, the trackers that these are or hold. Those that have not been read are left out."""
    made: dict[int, VariableTracker] = {}
    waiting: list[object] = list(roots)
    while waiting:
        found: Arguments = []
        VariableTracker.visit(found.append, waiting)
        fresh = [each for each in found if id(each) not in made and not is_unrealised(each)]
        made.update({id(each): each for each in fresh})
        waiting = [value for each in fresh for value in pending_writes(tx, each).values()]
    return made


def made_within_reach(tx: Translator, roots: Arguments) -> dict[int, VariableTracker]:
    """By id. What the code makes for itself is new in each run, and so is left out."""
    found = within_reach(tx, roots).items()
    # Nothing can change a context once its forward has ended, and older releases then forget its attributes.
    return {key: each for key, each in found if not (each.source or is_a(each, AutogradFunctionContextVariable))}


def snapshot_of(tx: Translator, trackers: Arguments) -> list[object]:
    """What differs once one of these tensors, containers or objects has been changed."""
    contents: list[object] = []
    for tracker in trackers:
        parts = [*pending_writes(tx, tracker).values(), *(items_in(tracker) if is_container(tracker) else ())]
        contents += [[id(unwrapped(part)) for part in parts if part is not None]]
        if is_a(tracker, TensorVariable):
            contents.append(times_written(tracker.as_proxy().node))
    return contents


def outliving(root: Translator) -> set[int]:
    """Ask this when the graph ends. The ids of what the traced code has made and the program can still reach."""
    if (held := _HELD.peek(root.output)) is None:
        is_returning = root.current_instruction.opname.startswith("RETURN_")
        outer = (each for each in stored_values(root)[0] if each.source is not None)
        variables = [*root.symbolic_globals.values(), *(() if is_returning else root.symbolic_locals.values())]
        held = _HELD.set(root.output, set(made_within_reach(root, [*root.stack, *variables, *outer])))
    return held


def kind_of(tracker: VariableTracker) -> type | None:
    """That of a container that can be changed."""
    tracker = unwrapped(tracker)
    kind = unread_type(tracker) or (tracker.python_type() if is_container(tracker) else object)
    return kind if kind in _MUTABLE else None
