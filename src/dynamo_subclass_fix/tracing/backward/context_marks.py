"""What the forward of an `autograd.Function` asks of autograd through its context, and Dynamo lets go by."""

from __future__ import annotations

from torch._dynamo.variables import VariableTracker
from torch.fx import Node

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import is_fullgraph, proved_wrong
from dynamo_subclass_fix.torch_api.memory import is_in_an_input
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.tensors import storages_of, tensors_of
from dynamo_subclass_fix.torch_api.trackers import Arguments, Translator, known_value, pending_writes, sequence_items
from dynamo_subclass_fix.tracing.python.objects import held_tensors
from dynamo_subclass_fix.tracing.state import follows_an_instance, is_ours_by_the_end
from dynamo_subclass_fix.tracing.trackers import fake_of


def refuse_ignored_marks(tx: Translator, context: VariableTracker, results: Arguments) -> None:
    """Call this once the forward is traced."""
    marks = pending_writes(tx, context)
    wants_none = "materialize_grads" in marks and known_value(marks["materialize_grads"].realize()) is False
    if wants_none and results[1:] and not is_fullgraph(tx) and is_ours_by_the_end(tx, refuse_ignored_marks):
        break_graph(Cause.CONTEXT_MARK, "an `autograd.Function` wants None as the gradient of an unused result")
    marked = marks.pop("dirty_tensors", None)  # Autograd clears it too, so the context keeps no such tensor in reach.
    if dirty := vars(context).get("dirty_tensors") if marked is None else sequence_items(marked):
        _refuse_stale_history(tx, dirty)


def _refuse_stale_history(tx: Translator, dirty: Arguments) -> None:
    """Only the function's result gains its history, and not the tensor that was marked. That may go unnoticed."""
    graph, memory = tx.output.current_tracer.graph, set().union(*(storages_of(fake_of(each)) for each in dirty))
    earlier = set(graph.nodes)
    stale = {node for node in earlier if any(storages_of(fake) & memory for fake in tensors_of(node))}

    def is_noticed() -> bool:
        if not follows_an_instance(tx.output):
            return False
        if not is_fullgraph(tx) or any(is_in_an_input(graph, fake_of(each)) for each in dirty):
            return True
        later: set[Node] = {user for node in stale for user in node.users} - earlier
        return len(later) > 1 or any(each.as_proxy().node in stale for each in held_tensors(tx.output))

    if proved_wrong(tx, _refuse_stale_history, is_noticed):
        break_graph(Cause.CONTEXT_MARK, "an `autograd.Function` marks a tensor dirty, which would keep its old history")
