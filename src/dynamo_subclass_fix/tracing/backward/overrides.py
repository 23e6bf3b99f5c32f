"""Overrides within a backward. They fire unless `backward()` is called on an instance, which is unknown while tracing.

So a backward is traced with dispatch on, and as long as each override only passes its call on, the result holds either
way. Otherwise the graph breaks if the loss may well be an instance; failing that we guess, and check the guess.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar

import torch
from torch._dynamo.exc import Unsupported
from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.variables import ConstantVariable, VariableTracker
from torch.fx import Node

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import Note, has_failed, is_fullgraph, restart, site_of
from dynamo_subclass_fix.torch_api.dispatch_state import subclass_dispatch
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.tensors import tensors_of
from dynamo_subclass_fix.torch_api.trackers import Arguments, Keywords, Translator, is_a, unwrapped
from dynamo_subclass_fix.tracing.backward.assumptions import likeness_test
from dynamo_subclass_fix.tracing.backward.gradients import note_backward
from dynamo_subclass_fix.tracing.classes import NO_DISPATCH, find_in_mro
from dynamo_subclass_fix.tracing.dispatch.plain import layout_of
from dynamo_subclass_fix.tracing.dispatch.probe import OverrideCall
from dynamo_subclass_fix.tracing.state import Scope, has_met_a_subclass, state_of
from dynamo_subclass_fix.tracing.trackers import Instance, NativeFunction, fake_of, instances_in, is_tensor, leaves

Traced = TypeVar("Traced")
_COMPUTE_NOTHING = (torch.ops.aten.alias.default, torch.detach)


class TracedBackward:
    def __init__(self, tx: Translator, expects_dispatch: bool) -> None:
        self._tx, self._outer = tx, tx.output.current_tracer
        self.key: Hashable = (TracedBackward, site_of(tx))
        self.expects_dispatch = expects_dispatch
        self.in_override = Scope()
        #: The results that are instances only because dispatch is on.
        self.guessed: set[VariableTracker] = set()

    def tracer(self) -> SubgraphTracer:
        """That of the backward's own graph."""
        tracer = self._tx.output.current_tracer
        while tracer.parent not in (None, self._outer):
            tracer = tracer.parent
        return tracer

    def depend_on_dispatch(self) -> None:
        state = state_of(self._tx.output)
        if not self.expects_dispatch or (state.class_spreads and not is_fullgraph(self._tx)):
            restart(self._tx, [self.key], "a backward depends on whether overrides fire")
        state.assumptions.expect_dispatch(True)


_BACKWARD: Note[TracedBackward | None] = Note("backward", lambda: None)
#: The backward of an `autograd.Function`, or the hook, that is being traced. It may be the first to meet a subclass.
current_backward = _BACKWARD.peek


def trace_backward(
    tx: Translator, results: Arguments, trace: Callable[[], Traced], returned: Callable[[Traced], VariableTracker]
) -> Traced:
    """`results` are those whose gradients it is given. If one has an override, the loss is likely to have it too."""
    backward = TracedBackward(tx, expects_dispatch=not any(map(has_dispatch, instances_in(results))))
    is_retried = has_failed(tx, backward.key)
    note_backward(tx.output)
    if has_failed(tx, Cause.GRADIENT_CLASS):
        break_graph(Cause.GRADIENT_CLASS, "a backward returns a subclass, which the next backward may look at")
    if is_retried:
        if not is_fullgraph(tx):
            break_graph(Cause.BACKWARD_OVERRIDE, "a backward gives another result where overrides fire")
        state_of(tx.output).assumptions.expect_dispatch(False)
    outer = current_backward(tx.output)
    _BACKWARD.set(tx.output, backward)
    try:
        with subclass_dispatch(tx, not is_retried) if has_met_a_subclass(tx.output) else contextlib.nullcontext():
            traced = trace()
        if has_met_a_subclass(tx.output):
            _check_gradients(tx, backward, returned(traced))
        return traced
    finally:
        _BACKWARD.set(tx.output, outer)


def has_dispatch(instance: Instance) -> bool:
    return find_in_mro(instance.class_type, "__torch_function__") is not NO_DISPATCH


def _check_gradients(tx: Translator, backward: TracedBackward, returned: VariableTracker) -> None:
    """A graph passes plain gradients on, whereas eager gives the next backward, or a hook, the very object."""
    for gradient in instances_in([returned]):
        is_bare_guess = gradient in backward.guessed and not (gradient.entries or gradient.namespace)
        if not (is_bare_guess and is_fullgraph(tx)):
            if gradient in backward.guessed and not backward.expects_dispatch:
                backward.depend_on_dispatch()
            if not is_fullgraph(tx):  # Those that were traced earlier run later, and may be given this object.
                restart(tx, [Cause.GRADIENT_CLASS], "a backward returns a subclass")
            break_graph(Cause.GRADIENT_CLASS, f"a backward returns a {gradient.class_type.__name__}")


def note_class_use(tx: Translator, instance: Instance) -> None:
    """The program does something with the instance that it could not do with a plain tensor."""
    backward = current_backward(tx.output)
    if backward is not None and not backward.in_override and instance in backward.guessed:
        backward.depend_on_dispatch()
    elif (
        backward is None and (body := RECOMPUTED.peek(tx.output)) and not body.in_override and instance in body.guessed
    ):
        body.overriding.append(instance)


class _Call(NamedTuple):
    arguments: Arguments
    result: VariableTracker
    operations: int

    def is_like(self, arguments: Arguments, result: VariableTracker, operations: int) -> bool:
        return operations == self.operations and _are_alike([*arguments, result], [*self.arguments, self.result])


class _WatchedFunction(NativeFunction):
    """The `func` that an override is given, which notes how it is called."""

    _nonvar_fields = NativeFunction._nonvar_fields | {"calls", "count"}
    calls: list[_Call]
    count: Callable[[], int]

    def call_function(self, tx: Translator, args: Arguments, kwargs: Keywords) -> VariableTracker:
        before = self.count()
        result = super().call_function(tx, args, kwargs)
        self.calls.append(_Call([*args, *kwargs.values()], result, self.count() - before))
        return result


class RecomputedBody:
    """That of a checkpoint. Eager runs it again within the backward pass, where overrides may not fire."""

    def __init__(self, detached: Arguments) -> None:
        self.in_override = Scope()
        #: Those that are instances only where dispatch is on: its results, and the arguments that eager detaches.
        self.guessed: set[VariableTracker] = set(detached)
        #: Those of them whose class the program has used, and the instances whose overrides have made a difference.
        self.overriding: list[Instance] = []
        #: Whether an override has made another call than the one that it was given.
        self.calls_otherwise = False
        #: The results of the calls that an override has passed on, and has then computed further with.
        self.altered: list[Node] = []

    def note_difference(self, given: Arguments, calls: list[_Call]) -> None:
        self.overriding += instances_in(given)
        if len(calls) == 1 and _are_alike(given, calls[0].arguments):
            self.altered += [each.as_proxy().node for each in leaves([calls[0].result]) if is_tensor(each)]
        else:
            self.calls_otherwise = True


#: The innermost one that is being traced with grad mode on.
RECOMPUTED: Note[RecomputedBody | None] = Note("recomputed", lambda: None)


def ask_overrides(
    tx: Translator, call: OverrideCall, ask: Callable[[VariableTracker], VariableTracker]
) -> VariableTracker:
    """The result of `ask(func)`. For code of the backward pass, this finds out if the overrides made a difference."""
    state, backward, body = state_of(tx.output), current_backward(tx.output), RECOMPUTED.peek(tx.output)
    watcher, given = backward or body, [*call.args, *(call.kwargs or {}).values()]
    if watcher is None or watcher.in_override:
        result, is_passed_on = ask(NativeFunction(call.function)), True
    else:
        function = _WatchedFunction(call.function)
        function.calls, function.count = [], functools.partial(_operations, tx, only_trained=backward is None)
        before = function.count()
        try:
            with watcher.in_override:
                result = ask(function)
        except Unsupported:
            if backward is not None:
                backward.depend_on_dispatch()  # With dispatch off, the backward may well be traceable.
            raise
        is_passed_on = len(function.calls) == 1 and function.calls[0].is_like(given, result, function.count() - before)
        watcher.guessed.update(set(instances_in([result])) - set(instances_in(given)))
    if backward is None:
        state.class_spreads = state.class_spreads or bool(instances_in([result]))
        if body and not is_passed_on:
            tensors = list(filter(is_tensor, leaves([result])))
            if any(fake_of(each).requires_grad for each in tensors):
                body.note_difference(given, function.calls)
            else:  # A later step may save what it computes from them.
                body.altered += [each.as_proxy().node for each in tensors]
    elif not is_passed_on:
        backward.depend_on_dispatch()
    return result


def _operations(tx: Translator, only_trained: bool) -> int:
    nodes = tx.output.current_tracer.graph.nodes
    calls = (node for node in nodes if node.op.startswith("call_") and node.target not in _COMPUTE_NOTHING)
    return sum(not only_trained or any(fake.requires_grad for fake in tensors_of(node)) for node in calls)


def _are_alike(first: Arguments, second: Arguments) -> bool:
    """Whether they are the same values, whatever their classes."""
    ours, theirs = (list(map(unwrapped, leaves(each))) for each in (first, second))
    return len(ours) == len(theirs) and all(map(_is_same_value, ours, theirs))


def _is_same_value(one: VariableTracker, other: VariableTracker) -> bool:
    if is_a(one, ConstantVariable) and is_a(other, ConstantVariable):
        return likeness_test(one.value)(other.value)
    return one is other or (is_tensor(one) and is_tensor(other) and layout_of(one) == layout_of(other))
