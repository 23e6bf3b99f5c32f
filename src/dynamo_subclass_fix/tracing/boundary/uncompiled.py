"""The compiler fails on a subclass where eager would not. That code runs eagerly, or the error says what failed."""

from __future__ import annotations

import contextlib
import gc
import sys
import traceback
from collections.abc import Callable, Iterator
from types import CodeType, MethodWrapperType
from typing import Any

import torch
from torch._dynamo.exc import (
    BackendCompilerFailed,
    InternalTorchDynamoError,
    RestartAnalysis,
    SkipFrame,
    TorchRuntimeError,
    Unsupported,
)
from torch._dynamo.output_graph import OutputGraph
from torch.fx import GraphModule
from torch.fx._lazy_graph_module import _LazyGraphModule

from dynamo_subclass_fix.torch_api import refusals
from dynamo_subclass_fix.torch_api.autograd import is_autograd_compiled, is_checkpoint_node
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import Compiled, is_fullgraph
from dynamo_subclass_fix.torch_api.frames import call_with_room
from dynamo_subclass_fix.torch_api.tensors import has_history, tensors_of
from dynamo_subclass_fix.tracing.backward.activations import may_be_differentiated_twice
from dynamo_subclass_fix.tracing.backward.saved import runs_under_hooks
from dynamo_subclass_fix.tracing.boundary.aliases import is_noticed
from dynamo_subclass_fix.tracing.boundary.cast_leaves import outdates_a_cast
from dynamo_subclass_fix.tracing.boundary.inference import IS_CALLED_IN_INFERENCE_MODE
from dynamo_subclass_fix.tracing.boundary.obstacles import known_obstacle
from dynamo_subclass_fix.tracing.classes import is_traced_class, is_users_wrapper
from dynamo_subclass_fix.tracing.state import PASSES, Pass, classes_met_before, existing_state

_OVERRIDE, _HOOKS = "__torch_function__", torch.Tensor._backward_hooks


@contextlib.contextmanager
def _modes_restored() -> Iterator[None]:
    """A backend that fails halfway through the graph has not left the modes that the graph enters."""
    has_grad, keys = torch.is_grad_enabled(), torch._C._dispatch_tls_local_include_set()
    excluded = torch._C._dispatch_tls_local_exclude_set()
    with torch.inference_mode(torch.is_inference_mode_enabled()), torch._C._ForceDispatchKeyGuard(keys, excluded):
        torch._C._set_grad_enabled(has_grad)
        yield


def compile_or_keep(original: Compiled, output: OutputGraph, graph: GraphModule, *args: Any, **kwargs: Any) -> Compiled:
    """Unlike skipping the frame, this keeps the guards, so that other inputs can still be compiled."""
    state, tx = existing_state(output), output.root_tx  # There is none if a graph is compiled again during a call.
    cls = next(iter((state and state.classes) or (classes_met_before(tx.f_code) if tx else ())), None)
    # Under compiled autograd, some releases would drop the gradients of a graph that was not compiled.
    if cls is None or output.export or is_autograd_compiled():
        return original(output, graph, *args, **kwargs)
    _LazyGraphModule.force_recompile(graph)
    as_it_is, backend = graph.forward, output.compiler_fn  # A backend may edit the graph before it fails.
    if (reason := known_obstacle(output, graph)) is None:
        if is_fullgraph(tx):
            return original(output, graph, *args, **kwargs)
        with _modes_restored():
            try:
                return original(output, graph, *args, **kwargs)
            except BackendCompilerFailed as error:
                if isinstance(error.inner_exception, RestartAnalysis):
                    raise
                reason = describe(error, cls)
            gc.collect()  # An inference mode that the backend has entered lasts as long as its frames.
    refusals.warn_of_eager_run(cls, reason)
    if state and state.inputs and any(map(has_history, tensors_of(*graph.graph.nodes))) and runs_under_hooks(tx):
        # The graph's own steps would save plain aliases, so Dynamo leaves the whole frame to eager.
        refusals.break_graph(Cause.COMPILER_FAILS, reason)
    # Its checkpoints would not recompute. But once the frame is skipped, the functions that it calls are compiled.
    has_checkpoint = any(map(has_history, tensors_of(*filter(is_checkpoint_node, graph.graph.nodes))))
    if has_checkpoint and not is_fullgraph(tx) and not may_be_differentiated_twice(output, graph.graph):
        refusals.break_graph(Cause.COMPILER_FAILS, reason)
    if outdates_a_cast(graph.graph):
        if not is_fullgraph(tx):  # A break could split the block, which empties autocast's cache.
            raise SkipFrame(reason)
        if state and any(is_noticed(real) for _, real in state.stand_ins.values()):  # It keeps no cast of an alias.
            refusals.break_graph(Cause.COMPILER_FAILS, reason)
    output.compiler_fn = lambda *_, **__: as_it_is
    try:
        return original(output, graph, *args, **kwargs)
    finally:
        output.compiler_fn = backend


def compile_or_skip(original: Callable[..., object], code: CodeType, *args: object, **kwargs: object) -> object:
    """Wraps Dynamo's `_compile`, whose caller skips the frame on `Unsupported` if breaks are allowed."""
    if _is_called_under_autograds_lock(code, args):
        refusals.break_graph(Cause.TENSOR_PROPERTY, "autograd calls `__torch_function__` while it renews a view")
    passes: list[Pass] = []
    token, mode_token = PASSES.set(passes), IS_CALLED_IN_INFERENCE_MODE.set(torch.is_inference_mode_enabled())
    try:
        return call_with_room(original, code, *args, **kwargs)
    except Exception as error:
        classes = [cls for each in passes for cls in each.state.classes]
        if not classes and isinstance(error, (InternalTorchDynamoError, TorchRuntimeError, AssertionError)):
            classes = classes_met_before(code) or _classes_given(args)  # Torch alone may not have come this far.
        is_export = any(each.output.export for each in passes)
        if not classes or isinstance(error, Unsupported) or is_export or is_autograd_compiled():
            raise
        cls = next(filter(is_users_wrapper, classes), classes[0])
        if not any(each.is_fullgraph for each in passes):
            refusals.warn_of_eager_run(cls, describe(error, cls))
        elif not is_users_wrapper(cls):
            raise
        refusals.break_graph(Cause.COMPILER_FAILS, describe(error, cls))
    finally:
        PASSES.reset(token)
        IS_CALLED_IN_INFERENCE_MODE.reset(mode_token)
        has_finaliser = any(hasattr(cls, "__del__") for each in passes for cls in each.state.classes)
        while passes:
            for step in passes.pop().state.last_steps:
                step()
        if has_finaliser:  # The passes are garbage in cycles, which would keep the frame's instances from ending.
            gc.collect()


def _classes_given(compile_arguments: tuple[Any, ...]) -> list[type]:
    """Those of the frame's own arguments, if it may be left to eager. The first flag is `one_graph`."""
    is_whole = next((each for each in compile_arguments if type(each) is bool), True)
    return [] if is_whole else list(filter(is_traced_class, map(type, compile_arguments[1].values())))


def _is_called_under_autograds_lock(code: CodeType, compile_arguments: tuple[Any, ...]) -> bool:
    """After a write, autograd renews a view's history and sets its hooks. Reading that history would then deadlock."""
    scopes = [frame.f_locals for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == _OVERRIDE]
    scopes += compile_arguments[1:2] if code.co_name == _OVERRIDE else []
    values = (value for scope in scopes for value in scope.values())
    return any(type(value) is MethodWrapperType and value.__self__ is _HOOKS for value in values)


def causes_of(error: BaseException | None) -> list[BaseException]:
    """The error, and then each one that led to it."""
    chain: list[BaseException] = []
    while error is not None and not any(error is known for known in chain):
        chain.append(error)
        error = getattr(error, "inner_exception", None) or error.__cause__ or error.__context__
    return chain


def describe(error: BaseException, cls: type, operator: object = None) -> str:
    """A clause. It names the class and the operator of the innermost handler that the error has passed, if any."""
    chain = causes_of(error)
    for refused in chain:
        if isinstance(refused, refusals.Refused) and refused.refusal is not None:
            return refused.refusal.happened
    for frame, _ in (step for each in chain for step in traceback.walk_tb(each.__traceback__)):
        if frame.f_code.co_name == "__torch_dispatch__" and len(names := frame.f_code.co_varnames) > 1:
            owner, called = frame.f_locals.get(names[0]), frame.f_locals.get(names[1])
            if is_users_wrapper(kind := owner if isinstance(owner, type) else type(owner)):
                cls, operator = kind, called
    where = "the compiler" if operator is None else f"`{operator}`"
    return f"{where} fails on a {cls.__name__} with {refusals.summary_of(chain[-1])}"
