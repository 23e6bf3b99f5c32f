"""An `autograd.Function` that autograd does not record. Dynamo traces its forward as an ordinary call."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch._dynamo.variables import AutogradFunctionVariable, TensorVariable, TupleVariable, VariableTracker

from dynamo_subclass_fix.torch_api.autograd import is_function_node
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.targets import memory_written_by, new_nodes
from dynamo_subclass_fix.torch_api.tensors import storages_of
from dynamo_subclass_fix.torch_api.trackers import (
    Arguments,
    Keywords,
    Original,
    Translator,
    call_pinned,
    const,
    is_a,
    new_tuple,
    pinned,
    unwrapped,
)
from dynamo_subclass_fix.tracing.backward.reentrant import GRAD_MODE_ANSWERS
from dynamo_subclass_fix.tracing.classes import is_from_torch
from dynamo_subclass_fix.tracing.dispatch.plain import graph_call, map_result, to_plain
from dynamo_subclass_fix.tracing.mentions import names_used
from dynamo_subclass_fix.tracing.state import is_ours_by_the_end
from dynamo_subclass_fix.tracing.trackers import fake_of


def apply_unrecorded(
    original: Original, function: AutogradFunctionVariable, tx: Translator, args: Arguments, kwargs: Keywords
) -> VariableTracker:
    """Autograd gives back no argument as itself, and no result that requires grad."""
    questions = len(GRAD_MODE_ANSWERS.of(tx.output))
    with new_nodes(tx.output.current_tracer.graph) as added:
        result = original(function, tx, args, kwargs)
    if any(map(is_function_node, added)):
        return result
    if any(GRAD_MODE_ANSWERS.of(tx.output)[questions:]) and is_ours_by_the_end(tx, apply_unrecorded):
        happened = "an `autograd.Function` with no trained argument asks for the grad mode, which eager turns off"
        break_graph(Cause.CONTEXT_MARK, happened, "Ask before `apply`, and pass the answer in")
    _set_up_context(function, tx, args, kwargs, result)
    if not is_a(unwrapped(result), (TupleVariable, TensorVariable)):
        return result
    given = [each for each in map(unwrapped, (*args, *kwargs.values())) if is_a(each, TensorVariable)]

    def as_returned(item: VariableTracker) -> VariableTracker:
        if not is_a(item := unwrapped(item), TensorVariable):
            return item
        fake = fake_of(item)
        is_given = any(fake_of(each) is fake for each in given)
        is_trained = fake.requires_grad and torch.is_grad_enabled()
        if not ((is_given or is_trained) and is_ours_by_the_end(tx, apply_unrecorded)):
            return item
        if not is_given:
            happened = "an `autograd.Function` with no trained argument uses a trained tensor"
            break_graph(Cause.CONTEXT_MARK, happened, "Pass that tensor to `apply`, or detach it")
        if fake.requires_grad:
            return graph_call(tx, torch.detach, to_plain(item))
        is_dirty = storages_of(fake) & memory_written_by(added) and "mark_dirty" in names_used(function.fn_cls.forward)
        return item if is_dirty else item.call_method(tx, "view_as", [item], {})

    return map_result(tx, as_returned, result)


def _set_up_context(function: Any, tx: Translator, args: Arguments, kwargs: Keywords, result: VariableTracker) -> None:
    """Dynamo leaves that out, although it may do more than fill the context, such as tag the result."""
    cls = function.fn_cls
    if is_from_torch(cls.setup_context) or not is_ours_by_the_end(tx, _set_up_context):
        return

    bound = inspect.signature(cls.forward).bind(*args, **kwargs)
    bound.apply_defaults()
    inputs = [each if is_a(each, VariableTracker) else pinned(tx, each) for each in bound.args]
    needs = tuple(is_a(each := unwrapped(given), TensorVariable) and fake_of(each).requires_grad for given in inputs)
    context = call_pinned(tx, _UnreadContext, const(needs))
    call_pinned(tx, cls.setup_context, context, new_tuple(inputs), result)


class _UnreadContext:
    """No backward will read it, so it takes the marks that Dynamo's own refuses."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad

    def _ignore(self, *values: object) -> None:
        return None

    save_for_backward = save_for_forward = mark_dirty = mark_non_differentiable = set_materialize_grads = _ignore
