"""Give backward the old value of an input that forward overwrites.

To save memory, the partitioner keeps an input and has backward recompute from it. It does so even if forward ends by
overwriting that input, as with a running statistic that is read and then updated. Inductor's gradients are then wrong.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._functorch import partitioners
from torch.fx import Graph, Node

from dynamo_subclass_fix.compat import mutated_inputs
from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.patching.usage import record_use


def install(seams: Seams) -> None:
    seams.wrap(partitioners, "_extract_fwd_bwd_modules", split, expects=("joint_module", "saved_values"))
    mutated_inputs.watch_mutations(seams)
    mutated_inputs.mark_cached_graphs(seams)
    seams.replace(mutated_inputs, "are_copied", True)


def split(original: Callable[..., Any], *args: Any, num_fwd_outputs: int, **kwargs: Any) -> Any:
    forward, backward = original(*args, num_fwd_outputs=num_fwd_outputs, **kwargs)
    overwritten = mutated_inputs.overwritten_inputs(forward.graph)
    output = next(iter(reversed(forward.graph.nodes)))
    values = list(output.args[0])
    stale = [index for index in range(num_fwd_outputs, len(values)) if _base_of(values[index]) in overwritten]
    if stale:
        copies: dict[Node, Node] = {}
        for index in stale:
            values[index] = _on_copy(forward.graph, values[index], copies)
        output.args = (type(output.args[0])(values),)
        forward.recompile()
        record_use("overwritten-inputs")
    return forward, backward


def _base_of(node: Any) -> Any:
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
            base = _on_copy(graph, node.args[0], copies)
            with graph.inserting_after(node):
                copy = graph.node_copy(node, lambda argument: base if argument is node.args[0] else argument)
        copies[node] = copy
    return copies[node]
