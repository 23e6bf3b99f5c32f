"""Dynamo reads a list or an iterator ahead of its consumer. Where that would show, it is read item by item."""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable

from torch._dynamo.bytecode_transformation import Instruction
from torch._dynamo.variables import BuiltinVariable, ListVariable, TensorVariable, TupleVariable, VariableTracker
from torch._dynamo.variables.lists import ListIteratorVariable

from dynamo_subclass_fix.torch_api.compilation import proved_wrong
from dynamo_subclass_fix.torch_api.trackers import (
    Arguments,
    Keywords,
    Original,
    Translator,
    call_builtin,
    call_pinned,
    is_a,
    known_value,
    new_list,
    pinned,
    unwrapped,
)
from dynamo_subclass_fix.tracing.inherited import iteration
from dynamo_subclass_fix.tracing.inherited.equality import order_as_python_does
from dynamo_subclass_fix.tracing.python.contents import kind_of
from dynamo_subclass_fix.tracing.state import is_ours, is_ours_to_mend

#: Each release has only some of these classes.
_LAZY = ("Generator", "LocalGeneratorObjectVariable", "MapVariable", "FilterVariable")
_OVER_A_SEQUENCE = ("ListIteratorVariable", "TupleIteratorVariable")
_USING_UP = (list, tuple, set, frozenset, dict, sum, sorted, min, max)
_FILLING: dict[object, Callable[..., object]] = {
    (list, "extend"): iteration.extend,
    (collections.deque, "extend"): iteration.extend,
    (set, "update"): iteration.add_each,
    (dict, "update"): iteration.set_each,
    (collections.OrderedDict, "update"): iteration.set_each,
}


def is_lazy(tracker: VariableTracker) -> bool:
    """Whether asking it for an item runs code of the program's."""
    return type(unwrapped(tracker)).__name__ in _LAZY


def _method_name(callee: VariableTracker) -> str | None:
    fields = vars(callee)
    return fields.get("name") or fields.get("method_name") if "obj" in fields else None


def _filling_of(callee: VariableTracker) -> Callable[..., object] | None:
    return _FILLING.get((kind_of(vars(callee)["obj"]), name)) if (name := _method_name(callee)) else None


def read_lazily(
    original: Callable[..., None], tx: Translator, callee: VariableTracker, args: Arguments, kwargs: Keywords
) -> None:
    """Wraps each call. In `items.extend(f(items[-1]) for f in steps)`, each step must see the items before it."""
    for each in [vars(callee)["obj"]] if _method_name(callee) == "pop" else args:
        order_as_python_does(tx, each)
    is_one_lazy = len(args) == 1 and not kwargs and is_lazy(args[0])
    if is_one_lazy and (filling := _filling_of(callee)) and is_ours_to_mend(tx, read_lazily):
        return tx.push(call_pinned(tx, filling, vars(callee)["obj"], *args))
    given = [each for each in map(unwrapped, args) if is_a(each, (ListIteratorVariable, ListVariable))]
    function = known_value(callee.realize()) if given else None
    ours = iteration.step_by_step(function) if callable(function) else None
    if not (ours or function is iter or any(function is each for each in _USING_UP)):
        return original(tx, callee, args, kwargs)
    lists = [each for each in given if type(each) is ListVariable]
    iterators = [each for each in given if is_a(each, ListIteratorVariable) and not is_lazy(each)]
    if function is iter:
        original(tx, callee, args, kwargs)
        if lists and is_a(tx.stack[-1], ListIteratorVariable) and _are_changed_later(tx, lists):
            tx.stack[-1].items = lists[0].items
        elif iterators and tx.stack[-1] is not iterators[0] and is_ours_to_mend(tx, read_lazily):
            tx.stack[-1] = iterators[0]  # Torch 2.4 copies it.
        return None
    if (iterators and is_ours_to_mend(tx, read_lazily)) or (ours and lists and _are_changed_later(tx, lists)):
        if ours:
            return original(tx, pinned(tx, ours), args, kwargs)
        args = [call_pinned(tx, iteration.rest_of, args[0]), *args[1:]] if unwrapped(args[0]) in iterators else args
    return original(tx, callee, args, kwargs)


def make_iterator(
    original: Original, builtin: BuiltinVariable, tx: Translator, args: Arguments, kwargs: Keywords
) -> VariableTracker:
    """For `reversed`, `zip` and their kin, Dynamo may give a tuple, which can be read any number of times."""
    is_of_a_tensor = builtin.fn is reversed and len(args) == 1 and type(args[0].realize()) is TensorVariable
    if is_of_a_tensor and is_ours_to_mend(tx, make_iterator):
        return call_pinned(tx, iteration.flip, args[0])
    result = original(builtin, tx, args, kwargs)
    is_tuple = type(result) is TupleVariable
    if is_tuple and tx.next_instruction.opname != "GET_ITER" and is_ours_to_mend(tx, make_iterator):
        return call_builtin(tx, iter, result)
    return result


def use_up_spread(tx: Translator, instruction: Instruction) -> bool:
    """Precedes `[*items]`, `f(*items)` and `a, b = items`, after which Dynamo would leave the iterator full."""
    place = -2 if instruction.opname == "CALL_FUNCTION_EX" and instruction.argval != 0 else -1  # Keywords lie on top.
    if type(unwrapped(tx.stack[place])).__name__ in _OVER_A_SEQUENCE and is_ours_to_mend(tx, use_up_spread):
        tx.stack[place] = call_pinned(tx, iteration.rest_of, tx.stack[place])
    return False


def unpack_with_a_list(original: Callable[..., None], tx: Translator, instruction: Instruction) -> None:
    """Wraps `first, *rest = items`, for which Dynamo makes a tuple."""
    use_up_spread(tx, instruction)
    original(tx, instruction)
    place = -1 - instruction.argval % 256  # Its low byte counts the targets before the star.
    if type(rest := tx.stack[place]) is TupleVariable and is_ours_to_mend(tx, unpack_with_a_list):
        tx.stack[place] = new_list(tx, rest.items)


def put_off_mapping(
    original: Original, builtin: BuiltinVariable, tx: Translator, args: Arguments, kwargs: Keywords
) -> VariableTracker:
    """Torch 2.4 calls the function for all items at once."""
    if is_ours_to_mend(tx, put_off_mapping):
        return call_pinned(tx, iteration.step_by_step(map), *args)
    return original(builtin, tx, args, kwargs)


def _are_changed_later(tx: Translator, lists: list[ListVariable]) -> bool:
    before = [list(each.items) for each in lists]

    def are_changed() -> bool:
        pairs = zip(before, (each.items for each in lists))
        return any(len(old) != len(new) or any(map(operator.is_not, old, new)) for old, new in pairs)

    is_known = proved_wrong(tx, _are_changed_later, lambda: is_ours(tx.output) and are_changed())
    return is_known and is_ours_to_mend(tx, read_lazily)  # The stand-ins rely on the other mends.
