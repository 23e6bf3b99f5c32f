"""Give backward the old value of an input that forward overwrites.

To save memory, the partitioner keeps an input and has backward recompute from it. It does so even if forward ends by
overwriting that input, as with a running statistic that is read and then updated. Inductor's gradients are then wrong.
"""

from __future__ import annotations

import contextvars
import importlib
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._functorch import partitioners
from torch.fx import Graph, Node

from dynamo_subclass_fix.fixes.torch.old_releases import AUTOGRAD_STAGE, CACHES_AUTOGRAD_GRAPHS, forward_metadata
from dynamo_subclass_fix.patching.seams import Seams

#: What AOTAutograd knows of the inputs of the graph that it is splitting.
_inputs: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("inputs", default=None)


def install(seams: Seams) -> None:
    seams.wrap(partitioners, "_extract_fwd_bwd_modules", _split, expects=("joint_module", "saved_values"))
    module, name, expects = AUTOGRAD_STAGE
    seams.wrap(importlib.import_module(module), name, _note_mutations, expects)
    if CACHES_AUTOGRAD_GRAPHS:
        cache = importlib.import_module("torch._functorch._aot_autograd.autograd_cache")
        seams.wrap(cache.AOTAutogradCacheDetails, "__init__", _extend_cache_key, expects=("self", "gm"))


def _note_mutations(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    """Some backends have the new values written after the graph, so only AOTAutograd's metadata tells of them."""
    token = _inputs.set(forward_metadata(*args, **kwargs).input_info)
    try:
        return original(*args, **kwargs)
    finally:
        _inputs.reset(token)


def _extend_cache_key(original: Callable[..., None], details: object, *args: object, **kwargs: object) -> None:
    """AOTAutograd's cache on disk is keyed by the graph before it is split, and would serve stock torch's split."""
    original(details, *args, **kwargs)
    vars(details)["overwritten_inputs_are_copied"] = True


def _split(original: Callable[..., tuple], *args: object, num_fwd_outputs: int, **kwargs: object) -> tuple:
    modules = forward, backward = original(*args, num_fwd_outputs=num_fwd_outputs, **kwargs)
    overwritten = _overwritten_inputs(forward.graph)
    output = next(iter(reversed(forward.graph.nodes)))
    values = list(output.args[0])
    stale = [index for index in range(num_fwd_outputs, len(values)) if _base_of(values[index]) in overwritten]
    if not stale:
        return modules
    copies: dict[Node, Node] = {}
    for index in stale:
        values[index] = _on_copy(forward.graph, values[index], copies)
    output.args = (type(output.args[0])(values),)
    forward.recompile()
    return forward, backward


def _base_of(node: object) -> object:
    while isinstance(node, Node) and (node.target is operator.getitem or getattr(node.target, "is_view", False)):
        node = node.args[0]
    return node


def _on_copy(graph: Graph, node: Node, copies: dict[Node, Node]) -> Node:
    """A copy of an input, or the same view of that copy as `node` is of the input."""
    if node not in copies:
        if node.op == "placeholder":
            with graph.inserting_before(next(other for other in graph.nodes if other.op != "placeholder")):
                copy = graph.call_function(torch.ops.aten.clone.default, (node,))
            copy.meta.update({key: node.meta[key] for key in ("tensor_meta", "val") if key in node.meta})
            if "val" in copy.meta:
                copy.meta["val"] = node.meta["val"].clone()
        else:
            base = _on_copy(graph, node.all_input_nodes[0], copies)
            with graph.inserting_after(node):
                copy = graph.node_copy(node, lambda argument: base if argument is node.args[0] else argument)
        copies[node] = copy
    return copies[node]


def _overwritten_inputs(forward: Graph) -> set[Node]:
    inputs = [node for node in forward.nodes if node.op == "placeholder"]
    found = {node.args[0] for node in forward.nodes if node.target is torch.ops.aten.copy_.default}
    described = _inputs.get()
    if described is not None and len(described) == len(inputs):
        found.update(node for node, info in zip(inputs, described) if info.mutates_data)
    return found.intersection(inputs)
