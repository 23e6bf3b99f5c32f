"""The steps of one compilation with a wrapper: each operation on fakes, the end of the graph, and the backend."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.exc import BackendCompilerFailed, RestartAnalysis, Unsupported
from torch._dynamo.output_graph import OutputGraph
from torch.fx import GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule

from dynamo_subclass_fix.torch_api import refusals
from dynamo_subclass_fix.torch_api.autograd import compile_finding_functions, without_autograd_cache
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import is_fullgraph, restart
from dynamo_subclass_fix.torch_api.memory import written_memory
from dynamo_subclass_fix.torch_api.tensors import storages_of, tensors_of
from dynamo_subclass_fix.torch_api.trackers import Translator
from dynamo_subclass_fix.tracing.backward.assumptions import changed
from dynamo_subclass_fix.tracing.boundary.uncompiled import causes_of, describe
from dynamo_subclass_fix.tracing.classes import is_users_wrapper, wrapper_class_of
from dynamo_subclass_fix.tracing.state import existing_state
from dynamo_subclass_fix.tracing.wrappers import tangents
from dynamo_subclass_fix.tracing.wrappers.frames import nested_compilation_off
from dynamo_subclass_fix.tracing.wrappers.gradient_classes import WRONG_GUESSES
from dynamo_subclass_fix.tracing.wrappers.inputs import guard_inputs
from dynamo_subclass_fix.tracing.wrappers.meeting import note_wrapper
from dynamo_subclass_fix.tracing.wrappers.old_releases import holding_traced_fakes, sparing_buffers
from dynamo_subclass_fix.tracing.wrappers.overlap import writes_to_shared_memory
from dynamo_subclass_fix.tracing.wrappers.own_code import guarding
from dynamo_subclass_fix.tracing.wrappers.results import keep_results_apart, renew_attributes

Run = Callable[..., Any]


def _has_wrappers(output: OutputGraph) -> bool:
    state = existing_state(output)
    return state is not None and state.has_wrappers and not output.export


def fake_result(original: Run, node: Node, tx: Translator, *args: object, **kwargs: object) -> object:
    """Wraps Dynamo's `get_fake_value`."""
    cls = None if existing_state(tx.output) is None or tx.output.export else wrapper_class_of(node)
    if cls is None:
        return original(node, tx, *args, **kwargs)
    note_wrapper(tx.output, cls)
    try:
        return guarding.run_node(tx, node, cls, lambda: original(node, tx, *args, **kwargs))
    except (refusals.Refused, RestartAnalysis):
        raise
    except Exception as error:
        is_unimplemented = any(isinstance(cause, NotImplementedError) for cause in causes_of(error))
        if isinstance(error, Unsupported):
            if not is_unimplemented:  # Dynamo has its own reason, which holds for plain tensors too.
                raise
            error.remove_from_stats()
        operator = (
            cls.__name__ if hasattr(node.target, "wrapper_class") else getattr(node.target, "__name__", node.target)
        )
        if not is_fullgraph(tx):
            refusals.warn_once(cls, describe(error, cls, operator))
        refusals.break_graph(Cause.COMPILER_FAILS, describe(error, cls, operator))


def end_graph(original: Run, output: OutputGraph, *args: object, **kwargs: object) -> object:
    result = guarding.end_graph(original, output, *args, **kwargs)
    if _has_wrappers(output):
        guard_inputs(output, guarding.names_used(output))
    return result


def call_backend(original: Run, output: OutputGraph, graph: GraphModule, *args: object, **kwargs: object) -> Run:
    """The work is done round the backend itself, where the inputs are those that the graph expects."""
    results = tensors_of(*list(graph.graph.nodes)[-1].all_input_nodes)
    if _has_wrappers(output) or WRONG_GUESSES.peek(output) is not None:
        compile: Run = functools.partial(_compile, output)
    elif sum(result.requires_grad for result in results) > 1 and any(map(tangents.expects_wrapper_zeros, results)):
        compile = _compile_for_unused_results
    else:
        return original(output, graph, *args, **kwargs)
    backend: Any = output.compiler_fn
    output.compiler_fn = functools.wraps(backend, updated=())(functools.partial(compile, backend))
    try:
        return original(output, graph, *args, **kwargs)
    except BackendCompilerFailed as error:
        if isinstance(error.inner_exception, (RestartAnalysis, refusals.Refused)):
            raise error.inner_exception from None
        raise
    finally:
        output.compiler_fn = backend


def _compile_for_unused_results(backend: Run, *args: object, **kwargs: object) -> Run:
    return tangents.with_wrapper_zeros(*compile_finding_functions(lambda: backend(*args, **kwargs)))


def _compile(output: OutputGraph, backend: Run, module: GraphModule, *args: object, **kwargs: object) -> Run:
    recorder, graph = guarding.recorder_of(output), module.graph
    if writes_to_shared_memory(output, graph, recorder.written):
        refusals.break_graph(Cause.WRAPPER_OVERLAP, "the graph writes to an input that shares memory with another")
    apart = keep_results_apart(graph)
    with_attributes = renew_attributes(graph, guarding.existing_objects(output))
    memory, inputs = written_memory(graph, recorder.written), (node for node in graph.nodes if node.op == "placeholder")
    written = [at for at, node in enumerate(inputs) if any(storages_of(fake) & memory for fake in tensors_of(node))]
    recomputation = _recomputation_for(output, module, written)
    output.tracing_context.fake_mode.allow_non_fake_inputs = True  # The recorder has each real tensor guarded.
    try:
        # A hit in this cache would skip the wrapper's code, which its key does not cover.
        with without_autograd_cache(), nested_compilation_off(), holding_traced_fakes():
            compiled, functions = compile_finding_functions(
                lambda: guarding.recording_backward(output, lambda: backend(module, *args, **kwargs))
            )
    except Exception:
        guarding.undo(output)
        if wrong := WRONG_GUESSES.peek(output):
            restart(output.root_tx, wrong, "a backward has tested the class of a gradient that was guessed wrongly")
        raise
    if (backward := guarding.BACKWARD.peek(output)) is not None:
        _check_when_backward_starts(functions, backward.footprint.guard())
    compiled = apart(sparing_buffers(written, compiled) if functions else compiled)
    return with_attributes(recomputation.around(compiled, functions) if recomputation else compiled)


def _recomputation_for(output: OutputGraph, module: GraphModule, written: list[int]) -> tangents.Recomputation | None:
    recorder, nodes = guarding.FORWARD.of(output), list(module.graph.nodes)
    if not any(is_users_wrapper(type(each)) and each.requires_grad for each in tensors_of(*nodes[-1].all_input_nodes)):
        return None
    _LazyGraphModule.force_recompile(module)  # A backend may edit the graph.
    return tangents.Recomputation(module.graph, module.forward, written, recorder.footprint.guard())


def _check_when_backward_starts(functions: Sequence[Any], is_unchanged: Callable[[], bool]) -> None:
    """Eager runs the wrapper's code in the backward pass, on the settings as they are by then."""

    def checking(backward: Run) -> Run:
        @torch._dynamo.disable  # `backward()` may be called while Dynamo looks for frames.
        def run(*args: object) -> object:
            if not is_unchanged():
                raise RuntimeError(f"dynamo_subclass_fix: {changed('something that the code of a wrapper reads')}.")
            return backward(*args)

        return run

    for function in functions:
        function.backward = staticmethod(checking(function.backward))
