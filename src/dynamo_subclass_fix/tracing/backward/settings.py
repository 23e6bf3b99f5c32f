"""The settings that the body of a checkpoint looks up, such as `training` or a scale.

Eager looks them up again when it recomputes, and a compiled backward pass does not, so they must stay until then.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo.source import Source
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import ConstDictVariable, ListVariable, SymNodeVariable, TensorVariable, VariableTracker

from dynamo_subclass_fix.torch_api.compilation import Note
from dynamo_subclass_fix.torch_api.tensors import has_history, has_values_of, is_wrapper_class, plain_leaf
from dynamo_subclass_fix.torch_api.trackers import Translator, const, is_a, is_unrealised, pending_writes, unwrapped
from dynamo_subclass_fix.tracing.backward.assumptions import Path, Question, likeness_test
from dynamo_subclass_fix.tracing.backward.local_state import SCALARS, differs
from dynamo_subclass_fix.tracing.backward.lookups import Places, assume_places_stay, is_stored, receiver_of, refuse_if
from dynamo_subclass_fix.tracing.python.contents import constant_of
from dynamo_subclass_fix.tracing.watching import watching

_PLACES: Note[Places] = Note("settings of checkpoints", dict)
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_LOOKUPS = (
    "LOAD_ATTR",
    "LOAD_GLOBAL",
    "LOAD_DEREF",
    "BINARY_SUBSCR",
    "BINARY_OP",
    "CALL",
    "CALL_METHOD",
    "CALL_FUNCTION",
)


def noting_settings() -> contextlib.AbstractContextManager[None]:
    return watching(InstructionTranslatorBase, "step", functools.partial(_note_step, set()))


def _is_a_setting(found: VariableTracker) -> bool:
    """Weights are left out, since sharding and offloading exchange them."""
    kind = found.class_type if is_a(found, TensorVariable) else type(constant_of(found))
    is_no_weight = issubclass(kind, Tensor) and not issubclass(kind, torch.nn.Parameter)
    return is_no_weight or kind in SCALARS or is_a(found, SymNodeVariable)


def _note_step(stored: set[str], original: Callable[[Translator], object], tx: Translator) -> object:
    """`stored` has the attributes that the body has set, as its second run will too."""
    before, outcome = list(tx.stack), original(tx)
    opname, name = tx.current_instruction.opname, tx.current_instruction.argval
    if opname == "STORE_ATTR":
        stored.add(name)
    if opname not in _LOOKUPS or not tx.stack or tx.stack[-1] is None or not _is_a_setting(unwrapped(tx.stack[-1])):
        return outcome
    found, comparison = tx.stack[-1], _comparison_of_top(tx)
    question = None if comparison is None else _question_in(comparison)

    def note_place(source: Source, path: Path) -> None:
        # The length of a cache is compared with a size, which is not known before backward.
        if not (comparison and is_a(comparison.other, SymNodeVariable)):
            _PLACES.of(tx.output)[source, path if question is None else (*path, (False, question))] = found

    if opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
        if found.source is not None and (
            opname == "LOAD_GLOBAL" or vars(found.source).get("member") == "cell_contents"
        ):
            note_place(found.source, ())
    elif opname == "LOAD_ATTR":
        if _is_from_outside(holder := unwrapped(before[-1])) and name not in stored and is_stored(holder, name):
            _refuse_later_change(tx, holder, name, found, question)
            note_place(holder.source, ((True, name),))
    elif not str(tx.f_globals.get("__name__")).startswith("torch."):  # `functional_call` swaps what it looks up.
        operands = [receiver_of(unwrapped(each)) for each in before[len(tx.stack) - 1 :] if each is not None]
        for holder, key in zip(operands, map(constant_of, operands[1:])):
            if type(key) in (int, str) and _is_from_outside(holder):
                is_item = is_a(holder, (ConstDictVariable, ListVariable))
                if is_item or (isinstance(key, str) and is_stored(holder, key)):
                    note_place(holder.source, ((not is_item, key),))
    return outcome


def _is_from_outside(holder: VariableTracker) -> bool:
    return holder.source is not None and not is_unrealised(holder)


class _Comparison(NamedTuple):
    sign: str
    other: VariableTracker
    is_on_the_left: bool


def _comparison_of_top(tx: Translator) -> _Comparison | None:
    """None unless the number that was just loaded is only compared."""
    following = tx.instructions[tx.instruction_pointer : (tx.instruction_pointer or 0) + 2]
    is_on_the_left = following[0].opname == "LOAD_CONST"
    step = following[-1 if is_on_the_left else 0]
    if not (_is_number(tx.stack[-1]) and step.opname == "COMPARE_OP" and step.argval in _COMPARISONS):
        return None
    other = const(following[0].argval) if is_on_the_left else unwrapped(tx.stack[-2])
    return _Comparison(step.argval, other, is_on_the_left)


def _question_in(comparison: _Comparison) -> Question | None:
    """A counter may move while the comparison that it is loaded for stays true."""
    if type(constant := constant_of(comparison.other)) not in (int, float):
        return None
    return Question(_COMPARISONS[comparison.sign], constant, comparison.is_on_the_left)


def _refuse_later_change(
    tx: Translator,
    holder: VariableTracker,
    name: str,
    found: VariableTracker,
    question: Question | None,
) -> None:
    """The check before backward compares with what the whole call has left."""
    earlier = pending_writes(tx, holder).get(name)

    def is_changed() -> bool:
        if (last := pending_writes(tx, holder).get(name)) is earlier or last is None or not differs(last, found):
            return False
        if question is None or not _is_number(last):
            return True
        return _answer(question, last) != _answer(question, found)

    refuse_if(tx, holder, is_changed, f"`{name}`")


def _is_number(tracker: VariableTracker) -> bool:
    return is_a(unwrapped(tracker), SymNodeVariable) or type(constant_of(tracker)) in (int, float)


def _answer(question: Question, number: VariableTracker) -> bool:
    """Asking it of a symbol guards on the answer."""
    return bool(question.ask(each.sym_num if is_a(each := number.realize(), SymNodeVariable) else constant_of(each)))


def _test_for(before: Any) -> Callable[[object], bool]:
    if not isinstance(before, Tensor):
        return likeness_test(before)
    with torch._C.DisableTorchFunction():  # It may be a result, and so close a cycle through its `grad_fn`.
        before = Tensor.detach(before) if has_history(before) else before

    def stays(now: object) -> bool:
        if now is before or not isinstance(now, Tensor):
            return now is before
        with torch._C.DisableTorchFunction():
            if isinstance(now, torch.nn.Parameter) and now.shape != before.shape:
                return True  # FSDP shows a weight as a plain tensor in the forward pass, and as its shard afterwards.
            return not (_holds_values(before) and _holds_values(now)) or _agree(plain_leaf(before), plain_leaf(now))

    return stays


def _agree(before: Tensor, now: Tensor) -> bool:
    """A cache may have grown at either end, with other rounding."""
    if before.shape == now.shape:
        return has_values_of(before, now)
    if before.dim() != now.dim() or any(old > new for old, new in zip(before.shape, now.shape)):
        return False
    start, end = tuple(slice(size) for size in before.shape), tuple(slice(-size, None) for size in before.shape)
    return any(torch.allclose(before, now[part].to(before), atol=1e-6, equal_nan=True) for part in (start, end))


def _holds_values(tensor: Tensor) -> bool:
    is_dense = not is_wrapper_class(type(tensor)) and torch._C._has_storage(tensor)
    return is_dense and Tensor.untyped_storage(tensor).nbytes() > 0


def assume_settings_stay(tx: Translator) -> None:
    """Call this when the graph ends."""
    assume_places_stay(tx, _PLACES.peek(tx.output) or {}, _test_for)
