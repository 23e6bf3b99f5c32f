"""`torch.inference_mode()` within a graph. AOTAutograd drops it, and older releases crash on a view made under it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.output_graph import OutputGraph
from torch.autograd.grad_mode import _enter_inference_mode, _exit_inference_mode
from torch.fx import Graph, GraphModule, Node

from dynamo_subclass_fix.torch_api.guards import guard_with
from dynamo_subclass_fix.torch_api.tensors import inner_names, metadata_of, storages_of, tensors_of, unflatten_wrapper
from dynamo_subclass_fix.torch_api.trackers import Translator
from dynamo_subclass_fix.tracing.classes import is_users_wrapper

IS_CALLED_IN_INFERENCE_MODE = ContextVar("is called in inference mode", default=False)


def _calls_of(graph: Graph, target: Callable[..., object]) -> list[Node]:
    return list(graph.find_nodes(op="call_function", target=target, sort=False))


def switches_inference_mode(graph: Graph) -> bool:
    return bool(_calls_of(graph, _enter_inference_mode))


def is_in_inference_mode(output: OutputGraph) -> bool:
    """Whether it may be on at this point of the call. Newer releases trace under `no_grad()` instead."""
    graph = output.root_tracer.graph
    is_entered = len(_calls_of(graph, _enter_inference_mode)) > len(_calls_of(graph, _exit_inference_mode))
    return is_entered or IS_CALLED_IN_INFERENCE_MODE.get()


def guard_inference_mode(tx: Translator) -> None:
    """Newer releases use one graph for that mode and for `no_grad()`."""
    is_on = IS_CALLED_IN_INFERENCE_MODE.get()
    text = f"inference mode is {'on' if is_on else 'off'}"
    guard_with(tx.import_source("builtins"), lambda _: torch.is_inference_mode_enabled() == is_on, lambda _: text)


def made_in_inference_mode(graph: Graph) -> set[int]:
    """The memory that is first used while the graph itself has that mode on."""
    modes, made_in = [False], dict[int, bool]()
    for node in graph.nodes if switches_inference_mode(graph) else ():
        if node.target is _enter_inference_mode:
            modes.append(bool(node.args[0]))
        elif node.target is _exit_inference_mode and modes[1:]:
            modes.pop()
        for storage in (storage for fake in tensors_of(node) for storage in storages_of(fake)):
            made_in.setdefault(storage, modes[-1] and node.op != "placeholder")
    return {storage for storage, is_made in made_in.items() if is_made}


def inference_results(graph: Graph) -> list[int]:
    """The positions of the results that lie in such memory."""
    if not (memory := made_in_inference_mode(graph)):
        return []
    results = [tensors_of(result) if isinstance(result, Node) else [] for result in list(graph.nodes)[-1].args[0]]
    return [at for at, fakes in enumerate(results) if any(storages_of(fake) & memory for fake in fakes)]


def replace_with_no_grad(graph: GraphModule) -> None:
    """That computes the same, unless the graph needs the mode for tensors that were made in it before the call."""
    nodes = list(graph.graph.nodes)
    entries = [node for node in nodes if node.target is _enter_inference_mode]
    inputs = (node.meta["grapharg"].example for node in nodes if node.op == "placeholder")
    if not entries or torch.is_inference_mode_enabled() or not all(node.args[0] for node in entries):
        return
    if any(isinstance(value, Tensor) and Tensor.is_inference(value) for value in inputs):
        return
    is_enabled, before = torch.is_grad_enabled(), dict[object, bool]()
    for node in nodes:
        if node.target is torch._C._set_grad_enabled:
            is_enabled = bool(node.args[0])
        elif node.target in (_enter_inference_mode, _exit_inference_mode):
            before[node], is_enabled = is_enabled, node.target is _exit_inference_mode and before[node.args[0]]
            node.target, node.args = torch._C._set_grad_enabled, (is_enabled,)
    graph.recompile()


def with_inference_results(
    positions: list[int], run: Callable[..., Sequence[object]]
) -> Callable[..., Sequence[object]]:
    return functools.partial(_converting, positions, run) if positions else run


def _converting(positions: list[int], run: Callable[..., Sequence[object]], *inputs: object) -> list[object]:
    results = list(run(*inputs))
    with torch.inference_mode():
        for position in positions:
            results[position] = _as_inference_tensor(results[position])
    return results


def _as_inference_tensor(value: Any) -> object:
    if type(value) is Tensor and not value.is_inference():
        return value.new_empty(0).set_(value)  # type: ignore[call-overload]
    if not is_users_wrapper(type(value)) or value.is_inference():
        return value
    inner = {name: _as_inference_tensor(getattr(value, name)) for name in inner_names(value)}
    wrapper = unflatten_wrapper(type(value), inner, metadata_of(value), value.size(), value.stride())
    vars(wrapper).update({**vars(value), **inner})
    return wrapper
