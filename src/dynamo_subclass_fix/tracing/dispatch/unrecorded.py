"""An `autograd.Function` that autograd does not record. Dynamo traces its forward as an ordinary call."""

from __future__ import annotations

import torch
from torch._dynamo.variables import AutogradFunctionVariable, TensorVariable, TupleVariable, VariableTracker

from dynamo_subclass_fix.torch_api.autograd import is_function_node
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.targets import new_nodes
from dynamo_subclass_fix.torch_api.trackers import Arguments, Keywords, Original, Translator, is_a, unwrapped
from dynamo_subclass_fix.tracing.dispatch.plain import graph_call, map_result, to_plain
from dynamo_subclass_fix.tracing.mentions import names_used
from dynamo_subclass_fix.tracing.state import is_ours_by_the_end
from dynamo_subclass_fix.tracing.trackers import fake_of


def apply_unrecorded(
    original: Original, function: AutogradFunctionVariable, tx: Translator, args: Arguments, kwargs: Keywords
) -> VariableTracker:
    """Autograd gives back no argument as itself, and no result that requires grad."""
    with new_nodes(tx.output.current_tracer.graph) as added:
        result = original(function, tx, args, kwargs)
    if any(map(is_function_node, added)) or not is_a(unwrapped(result), (TupleVariable, TensorVariable)):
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
        return (
            item if "mark_dirty" in names_used(function.fn_cls.forward) else item.call_method(tx, "view_as", [item], {})
        )

    return map_result(tx, as_returned, result)
