"""Running stock Dynamo on plain tensors in place of instances."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor
from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.variables import ListVariable, SliceVariable, TupleVariable, VariableTracker
from torch.fx import Proxy

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.tensors import has_history
from dynamo_subclass_fix.torch_api.trackers import (
    Arguments,
    Keywords,
    Translator,
    add_call,
    builtin,
    is_a,
    is_unrealised,
    new_list,
    new_tuple,
    read_facts_again,
    sequence_items,
)
from dynamo_subclass_fix.tracing.state import Scope, existing_state, state_of
from dynamo_subclass_fix.tracing.trackers import Instance, fake_of, instances_in, is_tensor, look_at

Operation = Callable[[Translator, Arguments, Keywords], VariableTracker]
Change = Callable[[VariableTracker], VariableTracker]


def map_argument(change: Change, tracker: VariableTracker) -> VariableTracker:
    """Apply `change` inside lists, tuples and slices, leaving the caller's containers as they are."""
    tracker = look_at(tracker, containers=True)
    items = tracker.items if is_a(tracker, SliceVariable) else sequence_items(tracker)
    if items is None:
        return change(tracker)
    changed = [map_argument(change, item) for item in items]
    if all(new is old.unwrap() for new, old in zip(changed, items)):
        return tracker
    if is_a(tracker, SliceVariable):
        return SliceVariable(changed)
    return ListVariable(changed) if is_a(tracker, ListVariable) else new_tuple(changed)


def map_result(tx: Translator, change: Change, result: VariableTracker) -> VariableTracker:
    """Apply `change` inside a result, whose containers keep their types."""
    result = look_at(result, containers=True)
    items = sequence_items(result)
    if items is None:
        return change(result)
    changed = [map_result(tx, change, item) for item in items]
    if all(new is old.unwrap() for new, old in zip(changed, items)):
        return result
    if type(result) is ListVariable:
        return new_list(tx, changed)
    if type(result) is TupleVariable:
        return new_tuple(changed)
    items[:] = changed  # a named tuple that an operation has just made
    return result


def to_plain(tracker: VariableTracker) -> VariableTracker:
    return map_argument(lambda item: item.plain() if is_a(item, Instance) else item, tracker)


def working_on_plain(tx: Translator) -> Scope:
    return state_of(tx.output).on_plain


def run_plain(tx: Translator, operation: Operation, args: Arguments, kwargs: Keywords) -> VariableTracker:
    """Run a built-in operation. A result that is one of the instances, as that of `x.mul_()` is, stays that object."""
    instances = instances_in(args, kwargs)
    before = [(layout_of(instance), _grad_state(instance)) for instance in instances]
    with working_on_plain(tx):
        result = operation(tx, [to_plain(a) for a in args], {name: to_plain(a) for name, a in kwargs.items()})
    for instance, (layout, grad_state) in zip(instances, before):
        is_reshaped = layout_of(instance) != layout
        if is_reshaped and instance.real is not None:
            refuse_change_of_input(instance, "the size, strides or storage")
        if is_reshaped or _grad_state(instance) != grad_state:
            read_facts_again(instance)
    by_fake = {id(fake_of(instance)): instance for instance in reversed(instances)}
    return map_result(
        tx, lambda r: by_fake.get(id(fake_of(r)), r) if not is_unrealised(r) and is_tensor(r) else r, result
    )


def run_builtin(tx: Translator, function: object, *args: VariableTracker) -> VariableTracker:
    return run_plain(tx, builtin(tx, function).call_function, list(args), {})


def _grad_state(instance: Instance) -> tuple[bool, bool]:
    return fake_of(instance).requires_grad, has_history(fake_of(instance))


def layout_of(tensor: VariableTracker) -> object:
    fake = fake_of(tensor)
    while is_functorch_wrapped_tensor(fake):  # Inside `vmap` or `jvp`, only the innermost tensor has a storage.
        fake = get_unwrapped(fake)
    if fake.layout != torch.strided:
        return fake.layout
    # A symbol as it was first written: comparing symbols would add guards, and Dynamo rewrites them as it learns.
    numbers = [n if isinstance(n, int) else n.node._expr for n in (*fake.size(), *fake.stride(), fake.storage_offset())]
    return numbers, fake.untyped_storage()._cdata


def refuse_change_of_input(instance: Instance, what: str) -> None:
    break_graph(
        Cause.INPUT_CHANGE,
        f"compiled code changes {what} of a {instance.class_type.__name__} that it was given",
        "Do that before the call, or use the operation's form without a trailing underscore",
    )


def graph_call(tx: Translator, function: object, *tensors: VariableTracker) -> VariableTracker:
    """Put a call into the graph as it is, past every override."""
    with working_on_plain(tx):
        return add_call(tx, function, *(tensor.as_proxy() for tensor in tensors))


_ATEN = torch.ops.aten
# These take a tensor's values or sizes for Dynamo's own bookkeeping.
_BOOKKEEPING = (torch._assert_async, _ATEN.sym_size.int, _ATEN.sym_stride.int, _ATEN.sym_storage_offset.default)


def refuse_unmodelled_use(
    original: Callable[..., Proxy], tracer: SubgraphTracer, kind: str, target: object, *args: Any, **kwargs: Any
) -> Proxy:
    """An instance that reaches the graph by a route that we do not model would lose its class silently."""
    state = existing_state(tracer.output_graph)
    if state is not None and not state.on_plain and not _passes_tensors_on(target):

        def check(value: object) -> None:
            if isinstance(value, Proxy) and value.node in state.owned_nodes:
                name, cls = getattr(target, "__name__", target), state.owned_nodes[value.node]
                break_graph(Cause.UNSEEN_CLASS, f"`{name}` would not see that its argument is a {cls.__name__}")

        torch.fx.node.map_aggregate((args[:2], kwargs.get("args"), kwargs.get("kwargs")), check)
    return original(tracer, kind, target, *args, **kwargs)


def _passes_tensors_on(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator) or any(target is known for known in _BOOKKEEPING)
