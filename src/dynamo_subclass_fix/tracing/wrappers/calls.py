"""Calls of a wrapper's constructor and methods, and of built-ins on it."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable

import torch
from torch import Tensor
from torch._dynamo.exc import SkipFrame, Unsupported
from torch._dynamo.variables import TensorVariable, UserDefinedClassVariable, VariableTracker

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import trace_or_restart
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.trackers import (
    Arguments,
    Keywords,
    Original,
    Translator,
    add_call,
    call_pinned,
    known_value,
    pending_writes,
    pinned,
    run_assigned_item,
)
from dynamo_subclass_fix.tracing.classes import is_users_wrapper, overridden_names, wrapper_class_of
from dynamo_subclass_fix.tracing.mentions import names_used
from dynamo_subclass_fix.tracing.state import has_met_a_subclass, state_of
from dynamo_subclass_fix.tracing.trackers import fake_of, instances_in
from dynamo_subclass_fix.tracing.wrappers import metadata
from dynamo_subclass_fix.tracing.wrappers.attributes import (
    is_graph_value,
    is_wrapper_lazily,
    may_write,
    own_member,
    refuse_namespace,
    refuse_unseen_write,
    set_attribute,
)
from dynamo_subclass_fix.tracing.wrappers.gradient_classes import note_question
from dynamo_subclass_fix.tracing.wrappers.meeting import note_wrapper
from dynamo_subclass_fix.tracing.wrappers.own_code.guarding import RUN

_CONVERSIONS = {len: "__len__", bool: "__bool__", int: "__int__", float: "__float__"}


def construct(
    original: Original, cls: UserDefinedClassVariable, tx: Translator, args: Arguments, kwargs: Keywords
) -> VariableTracker:
    """Graph nodes take tensors and literals only, so the other arguments go into the function that the node calls."""
    if not is_users_wrapper(cls.value) or tx.output.export:
        return original(cls, tx, args, kwargs)
    kind = cls.value
    note_wrapper(tx.output, kind)
    given: dict[int | str, VariableTracker] = dict([*enumerate(args), *kwargs.items()])
    passed = {key: value for key, value in given.items() if is_graph_value(value)}
    try:
        fixed = {key: metadata.materialise(tx, value) for key, value in given.items() if key not in passed}
        proxies = tuple(value.as_proxy() for value in passed.values())
    except (Unsupported, NotImplementedError) as unsupported:
        if isinstance(unsupported, Unsupported):
            unsupported.remove_from_stats()
        return original(cls, tx, args, kwargs)  # It takes some arguments that we do not, or says why not.
    keys, positions, names = list(passed), range(len(args)), list(kwargs)

    def make_wrapper(*values: object) -> object:
        everything = {**fixed, **dict(zip(keys, values))}
        return kind(*(everything[i] for i in positions), **{name: everything[name] for name in names})

    vars(make_wrapper).update(wrapper_class=kind, fixed_arguments=list(fixed.values()))
    return add_call(tx, make_wrapper, *proxies)


def call_method(
    original: Original, tensor: VariableTracker, tx: Translator, name: str, args: Arguments, kwargs: Keywords
) -> VariableTracker:
    """Dynamo runs a wrapper's method once, on fakes, and guards on nothing that it reads. Trace it instead.

    Overrides of Tensor's methods are left to Dynamo where it can, as they tend to lean on `super()` and dispatch.
    """
    method = own_member(tx, tensor, name)
    if not isinstance(method, types.FunctionType):
        returned = original(tensor, tx, name, args, kwargs)
        if name == "__setitem__" and has_met_a_subclass(tx.output):
            # Otherwise we would not see the handler.
            run_assigned_item(tx, lambda node: wrapper_class_of(node) and RUN not in node.meta)
        return returned
    is_passed_over = hasattr(TensorVariable, f"method_{name}") and not name.startswith("__")
    is_override = name in overridden_names(type(fake_of(tensor)))

    def trace() -> VariableTracker:
        _refuse_stale_class_attributes(tx, method)
        with state_of(tx.output).in_wrapper_method:
            return pinned(tx, method).call_function(tx, [tensor, *args], kwargs)

    if not is_passed_over and (is_override or not may_write(method)):
        if (not is_override or instances_in(args, kwargs)) and (result := trace_or_restart(tx, method, trace)):
            return result
        graph = tx.output.current_tracer.graph
        known = len(graph.nodes)
        try:
            return original(tensor, tx, name, args, kwargs)
        except Unsupported as unsupported:
            unsupported.remove_from_stats()
            for node in reversed(list(graph.nodes)[known:]):
                if node.op.startswith("call_") and not node.users:
                    tx.output.current_tracer.remove_node(node)
    return trace()


def _refuse_stale_class_attributes(tx: Translator, method: types.FunctionType) -> None:
    """Through an object, Dynamo finds the old value of a class attribute that the compiled code has set."""
    for tracker in tx.output.side_effects.id_to_variable.values():
        if type(tracker) is UserDefinedClassVariable and not issubclass(tracker.value, torch.Tensor):
            for name in pending_writes(tx, tracker).keys() & names_used(method):
                happened = f"`{method.__qualname__}` reads `{name}`, which the compiled code has changed"
                break_graph(Cause.WRAPPER_READS_CHANGE, happened)


def call_builtin_on_wrapper(
    original: Original, callee: VariableTracker, tx: Translator, args: Arguments, kwargs: Keywords
) -> VariableTracker:
    result = None
    note_question(tx, callee, args)
    if args and not tx.output.export and is_wrapper_lazily(args[0]):
        function = known_value(callee)
        if function is setattr and len(args) == 3:
            result = set_attribute(tx, args[0].realize(), args[1].as_python_constant(), args[2])
        elif function in (delattr, object.__delattr__, object.__setattr__) and len(args) > 1:
            refuse_unseen_write(args[0].realize(), args[1].as_python_constant())
        elif function is vars and len(args) == 1:
            if tx is tx.output.root_tx and not tx.one_graph:
                # Resumed after the call, Dynamo would take the result for any dict, and put off writes to it.
                raise SkipFrame("dynamo_subclass_fix: vars() of a wrapper subclass")
            refuse_namespace(args[0].realize())
        elif function is type and len(args) == 1:  # Without a source, Dynamo knows nothing of the class's attributes.
            result = pinned(tx, type(fake_of(args[0].realize())))
        elif function in _CONVERSIONS and len(args) == 1:
            method = own_member(tx, args[0].realize(), _CONVERSIONS[function])
            result = call_pinned(tx, method, *args) if inspect.isfunction(method) else None
    return result or original(callee, tx, args, kwargs)


def describe_tensor(original: Callable[..., dict[str, object]], value: Tensor) -> dict[str, object]:
    """Dynamo asks each fake for its size, contiguity and so on, with arguments that an override may not take."""
    kind = type(value)
    if not is_users_wrapper(kind) or overridden_names(kind).isdisjoint(("is_contiguous", "size", "stride")):
        return original(value)
    with torch._C.DisableTorchFunction(), torch._subclasses.fake_tensor.maybe_get_fake_mode(value):  # type: ignore[union-attr]
        size, stride = Tensor.size(value), Tensor.stride(value)
        facts = original(torch.empty_strided(size, stride, dtype=value.dtype, device=value.device))
        facts.update(class_type=kind, requires_grad=value.requires_grad, has_grad_fn=value.grad_fn is not None)
        return facts
