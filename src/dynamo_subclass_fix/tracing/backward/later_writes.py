"""Code that changes `.data` of one of the graph's own values after a graph break.

Eager's backward pass reads the new data where it has saved that very object, and nowhere else. A compiled one has
saved whatever the compiler chose, so the whole frame is left to eager.
"""

from __future__ import annotations

from torch._dynamo.variables import VariableTracker

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import Lifetime, Note
from dynamo_subclass_fix.torch_api.memory import is_in_an_input
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.tensors import has_history, tensors_of
from dynamo_subclass_fix.torch_api.trackers import Translator, unwrapped
from dynamo_subclass_fix.tracing.backward.lookahead import before_last_backward, owners_of_changed_data, steps_ahead
from dynamo_subclass_fix.tracing.backward.saved import SavedTensors
from dynamo_subclass_fix.tracing.python.objects import held_tensors
from dynamo_subclass_fix.tracing.state import follows_an_instance
from dynamo_subclass_fix.tracing.trackers import fake_of, is_tensor

#: The names of the nodes whose data some pass over the frame has come to assign. They are the same in each pass.
_ASSIGNED: Note[set[str]] = Note("nodes whose data is assigned", set, Lifetime.FRAME)


def note_assigned(tx: Translator, tensor: VariableTracker) -> None:
    """The assignment may break the graph, and may stand in a function that is called."""
    _ASSIGNED.of(tx.output).add(tensor.as_proxy().node.name)


def _tensors_that_may_change(tx: Translator) -> list[VariableTracker]:
    nodes = _ASSIGNED.peek(tx.output) or set()
    variables = list(owners_of_changed_data(before_last_backward(steps_ahead(tx))))
    if not (nodes or variables):
        return []
    bound = {name: unwrapped(each) for name, each in tx.symbolic_locals.items() if each is not None}
    direct = {id(each) for each in (*bound.values(), *(unwrapped(each) for each in tx.stack if each is not None))}
    named = {id(bound[name]) for name in variables if name in bound}
    # An item, or a variable that is yet to be set, may be any tensor within a list or an object.
    is_open = not all(name in bound and is_tensor(bound[name]) for name in variables)
    held = held_tensors(tx.output)
    return [
        each
        for each in held
        if id(each) in named or each.as_proxy().node.name in nodes or (is_open and id(each) not in direct)
    ]


def refuse_later_writes(tx: Translator) -> None:
    """Call this when the graph ends."""
    if tx.current_instruction.opname.startswith("RETURN_") or not follows_an_instance(tx.output):
        return
    for tensor in _tensors_that_may_change(tx):
        node, fake = tensor.as_proxy().node, fake_of(tensor)
        if node.op == "placeholder":
            continue
        is_used = any(has_history(result) and result is not fake for result in tensors_of(*node.users))
        if SavedTensors.of(tx.output).holds(fake) or (is_used and not is_in_an_input(node.graph, fake)):
            break_graph(Cause.DATA_AFTER_USE, "`data` of a value that the graph has used changes after a graph break")
