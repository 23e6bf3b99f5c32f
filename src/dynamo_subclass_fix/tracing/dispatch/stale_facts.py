"""A tracker keeps the size and the `requires_grad` that its tensor had at first, which a step in place may change.

Newer releases read them again. Older ones are right on their own where a break at a subclass comes in between.
"""

from __future__ import annotations

import torch
from torch._dynamo.variables import TensorVariable, VariableTracker

from dynamo_subclass_fix.torch_api.tensors import storages_of
from dynamo_subclass_fix.torch_api.trackers import (
    Arguments,
    Keywords,
    Original,
    Translator,
    is_a,
    read_facts_again,
    run_assigned_item,
)
from dynamo_subclass_fix.tracing.backward.reentrant import note_question_about_autograd
from dynamo_subclass_fix.tracing.dispatch.failures import expects_an_error
from dynamo_subclass_fix.tracing.state import has_met_a_subclass, is_ours_by_the_end
from dynamo_subclass_fix.tracing.trackers import fake_of

_CHANGING_FACTS = {"t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "as_strided_", "detach_"}
_CHANGING_FACTS |= {"set_", "data"}


def note_change(tx: Translator, tensor: VariableTracker, name: object) -> None:
    """Call this after a method of this name has run, or an attribute of this name was set."""
    if name in _CHANGING_FACTS and type(tensor) is TensorVariable and is_ours_by_the_end(tx, note_change):
        is_trained = tensor.requires_grad  # On old releases only the tracker knows it of a Function's result.
        read_facts_again(tensor)
        tensor.requires_grad = tensor.requires_grad or (is_trained and name != "detach_")


def _catch_up_on_history(tracker: VariableTracker) -> None:
    """A write gives a history to every view of its target, so this is found out only when one of them is used."""
    if is_a(tracker, TensorVariable) and not tracker.requires_grad and fake_of(tracker).requires_grad:
        read_facts_again(tracker)


def read_attribute(original: Original, tensor: VariableTracker, tx: Translator, name: str) -> VariableTracker:
    if name in ("requires_grad", "grad_fn") and has_met_a_subclass(tx.output):
        _catch_up_on_history(tensor)
    if name in ("requires_grad", "grad_fn", "is_leaf"):
        note_question_about_autograd(tx, tensor)
    return original(tensor, tx, name)


def apply_function(
    original: Original, function: VariableTracker, tx: Translator, args: Arguments, kwargs: Keywords
) -> VariableTracker:
    """Dynamo drops the backward of an `autograd.Function` if it takes no argument to require grad."""
    if has_met_a_subclass(tx.output):
        VariableTracker.visit(_catch_up_on_history, (args, kwargs))
    return original(function, tx, args, kwargs)


def record_assigned_item(tx: Translator, tensor: VariableTracker, value: VariableTracker) -> None:
    """Call this right after the assignment. Older releases do not run it on the fake, for its history or its error."""
    if not isinstance(value, TensorVariable):
        return
    gains_history = torch.is_grad_enabled() and fake_of(value).requires_grad and not fake_of(tensor).requires_grad
    may_overlap = storages_of(fake_of(value)) & storages_of(fake_of(tensor))
    if (gains_history or may_overlap or expects_an_error(tx)) and is_ours_by_the_end(tx, record_assigned_item):
        run_assigned_item(tx, lambda _: True)
