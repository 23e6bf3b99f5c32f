"""Runs Dynamo's graph as it is where the backend fails on a subclass, as eager would not have failed."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.output_graph import OutputGraph
from torch.fx import GraphModule
from torch.fx._lazy_graph_module import _LazyGraphModule

from dynamo_subclass_fix.torch_api import refusals
from dynamo_subclass_fix.torch_api.autograd import is_autograd_compiled
from dynamo_subclass_fix.torch_api.compilation import is_fullgraph
from dynamo_subclass_fix.tracing.state import existing_state

Compiled = Callable[..., Any]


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
    state = existing_state(output)
    # Under compiled autograd, some releases would drop the gradients of a graph that was not compiled.
    if state is None or not state.classes or is_fullgraph(output.root_tx) or output.export or is_autograd_compiled():
        return original(output, graph, *args, **kwargs)
    _LazyGraphModule.force_recompile(graph)
    as_it_is, backend = graph.forward, output.compiler_fn  # A backend may edit the graph before it fails.
    with _modes_restored():
        try:
            return original(output, graph, *args, **kwargs)
        except BackendCompilerFailed as error:
            reason = f"compiling it raised {refusals.summary_of(error.inner_exception)}"
        gc.collect()  # An inference mode that the backend has entered lasts as long as its frames.
    refusals.warn_of_eager_run(next(iter(state.classes)), reason)
    output.compiler_fn = lambda *_, **__: as_it_is
    try:
        return original(output, graph, *args, **kwargs)
    finally:
        output.compiler_fn = backend
