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
from torch._dynamo.exc import BackendCompilerFailed, InternalTorchDynamoError, RestartAnalysis, Unsupported
from torch._dynamo.output_graph import OutputGraph
from torch.fx import GraphModule
from torch.fx._lazy_graph_module import _LazyGraphModule

from dynamo_subclass_fix.torch_api import refusals
from dynamo_subclass_fix.torch_api.autograd import is_autograd_compiled
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import is_fullgraph
from dynamo_subclass_fix.torch_api.frames import call_with_room
from dynamo_subclass_fix.torch_api.memory import is_in_an_input, is_writing
from dynamo_subclass_fix.torch_api.tensors import (
    base_of,
    has_history,
    is_trained_leaf,
    storages_of,
    tensors_of,
    times_written,
)
from dynamo_subclass_fix.tracing.backward.activations import has_watched_activation
from dynamo_subclass_fix.tracing.backward.saved import runs_under_hooks
from dynamo_subclass_fix.tracing.boundary.aliases import inputs_behind_operands
from dynamo_subclass_fix.tracing.boundary.inference import IS_CALLED_IN_INFERENCE_MODE, switches_inference_mode
from dynamo_subclass_fix.tracing.boundary.old_releases import loses_a_requires_grad
from dynamo_subclass_fix.tracing.boundary.sharing import overlap_beyond_the_compiler, written_inputs
from dynamo_subclass_fix.tracing.boundary.unused import nodes_in_use
from dynamo_subclass_fix.tracing.boundary.written_views import peculiarity_of, real_input
from dynamo_subclass_fix.tracing.classes import is_users_wrapper
from dynamo_subclass_fix.tracing.dispatch.data import is_written_through_data
from dynamo_subclass_fix.tracing.dispatch.failures import may_raise_when_run
from dynamo_subclass_fix.tracing.state import PASSES, Pass, classes_met_before, existing_state, state_of

Compiled = Callable[..., Any]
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
    if (reason := _known_obstacle(output, graph)) is None:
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
    output.compiler_fn = lambda *_, **__: as_it_is
    try:
        return original(output, graph, *args, **kwargs)
    finally:
        output.compiler_fn = backend


def _known_obstacle(output: OutputGraph, graph: GraphModule) -> str | None:
    """What a backend would accept, and then get wrong or fail on during the call."""
    if overlap_beyond_the_compiler(output, [argument.example for argument in output.graphargs]):
        return "the graph writes to inputs that share memory"
    if has_watched_activation(output, graph.graph):
        return "a hook, `retain_grad()` or `autograd.grad` may ask for the gradient of a value that the graph has used"
    written = {node: real_input(output, node) for node in written_inputs(output)}
    enters_inference_mode = switches_inference_mode(graph.graph) and not torch.is_inference_mode_enabled()
    if enters_inference_mode and any(map(torch.Tensor.is_inference, written.values())):
        return "the graph enters inference mode and writes to an inference tensor from outside"
    for peculiarity in filter(None, map(peculiarity_of, written.values())):
        return f"the graph writes to {peculiarity}"
    views = (node for node, real in written.items() if has_history(real) and is_trained_leaf(base_of(real)))
    if any(is_written_through_data(output, node) for node in views):
        return "the graph writes through `.data` to a view of a leaf that requires grad"
    operands = state_of(output).given_to_operators
    if operands and any(id(real_input(output, node)) in operands for node in inputs_behind_operands(graph.graph)):
        return "custom operators are given both an instance and a plain tensor with its values"
    if fallible := [node for node in graph.graph.nodes if may_raise_when_run(node.target)]:
        own = set().union(*map(storages_of, tensors_of(*fallible)))  # A write to a result is no use of it.
        in_use = nodes_in_use(graph.graph, lambda node: not any(storages_of(fake) & own for fake in tensors_of(node)))
        for node in set(fallible) - in_use:
            return f"`{getattr(node.target, '__name__', node.target)}` may raise, and its result is not used"
    if _returns_a_trained_alias(graph):
        return "the graph writes a value that requires grad to a detached alias of an input, and returns it"
    if _records_a_write_to_viewed_list(graph):
        return "a `_foreach_` function gives a history to a tensor that has views"
    if _loses_a_version(output, graph):
        return "the code goes on to read `_version`, and the graph writes to a tensor that it has made"
    if loses_a_requires_grad(graph.graph):
        return "the graph computes with a view that `no_grad()` has made"
    if _has_false_view(graph):
        return "a result claims the storage of an input, and holds other tensors"
    return None


def _returns_a_trained_alias(graph: GraphModule) -> bool:
    """AOTAutograd would remake it from the input, which has not gained that history."""
    nodes = list(graph.graph.nodes)
    inputs = tensors_of(*(node for node in nodes if node.op == "placeholder"))
    for fake in filter(has_history, tensors_of(*filter(times_written, nodes[-1].all_input_nodes))):
        sharers = [each for each in inputs if storages_of(each) & storages_of(fake)]
        if sharers and not any(each.requires_grad for each in sharers):
            return True
    return False


def _records_a_write_to_viewed_list(graph: GraphModule) -> bool:
    """AOTAutograd would leave the views without that history."""
    lists = (
        node.args[0]
        for node in graph.graph.nodes
        if node.args and isinstance(node.args[0], (list, tuple)) and is_writing(node)
    )
    bases = {id(base_of(fake)) for targets in lists for fake in tensors_of(*targets) if has_history(fake)}
    fakes = tensors_of(*graph.graph.nodes) if bases else ()
    return any(base_of(fake) is not fake and id(base_of(fake)) in bases for fake in fakes)


def _loses_a_version(output: OutputGraph, graph: GraphModule) -> bool:
    """AOTAutograd turns a write into a new tensor, whose count starts at zero."""
    if "_version" not in output.root_tx.f_code.co_names or not output.compile_subgraph_reason.graph_break:
        return False
    written = filter(times_written, list(graph.graph.nodes)[-1].all_input_nodes)
    return not all(is_in_an_input(graph.graph, fake) for fake in tensors_of(*written))


def _has_false_view(graph: GraphModule) -> bool:
    """In inference mode a wrapper is given `to`, whose schema says "alias". AOTAutograd would return the input."""
    nodes = list(graph.graph.nodes)
    inputs, results = (
        [fake for fake in tensors_of(*some) if is_users_wrapper(type(fake))]
        for some in ((node for node in nodes if node.op == "placeholder"), nodes[-1].all_input_nodes)
    )
    with torch._C.DisableTorchFunction():
        memory = {fake.untyped_storage()._cdata: storages_of(fake) for fake in inputs} if results else {}
        claimed = ((fake, memory.get(fake.untyped_storage()._cdata)) for fake in results)
        return any(inner is not None and not inner & storages_of(fake) for fake, inner in claimed)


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
        if not classes and isinstance(error, InternalTorchDynamoError):
            classes = classes_met_before(code)  # Torch alone would not have come this far.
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
