"""Which inputs a forward graph of AOTAutograd overwrites, on torch 2.1 and later."""

from __future__ import annotations

import contextvars
import importlib
from collections.abc import Callable
from typing import Any

import torch

from dynamo_subclass_fix.compat.release import RELEASE
from dynamo_subclass_fix.patching.seams import Seams

#: Set by the patch that saves copies of them for backward.
are_copied = False
_inputs: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("inputs", default=None)


def watch_mutations(seams: Seams) -> None:
    """Some backends have the new values written after the graph, so only AOTAutograd's metadata tells of them."""

    def compile_graphs(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        metadata = kwargs["fw_metadata"] if RELEASE < (2, 9) else args[0].fw_metadata
        token = _inputs.set(metadata.input_info)
        try:
            return original(*args, **kwargs)
        finally:
            _inputs.reset(token)

    if RELEASE < (2, 9):
        module = importlib.import_module("torch._functorch.aot_autograd")
        seams.wrap(module, "aot_dispatch_autograd", compile_graphs, expects=("flat_fn", "flat_args", "aot_config"))
    else:
        module = importlib.import_module("torch._functorch._aot_autograd.graph_compile")
        seams.wrap(module, "aot_stage2_autograd", compile_graphs, expects=("aot_state",))


def mark_cached_graphs(seams: Seams) -> None:
    """AOTAutograd's cache on disk is keyed by the graph before it is split, and would serve stock torch's split."""

    def describe(original: Callable[..., None], details: Any, *args: Any, **kwargs: Any) -> None:
        original(details, *args, **kwargs)
        details.overwritten_inputs_are_copied = True

    if RELEASE >= (2, 5):
        module = importlib.import_module("torch._functorch._aot_autograd.autograd_cache")
        seams.wrap(module.AOTAutogradCacheDetails, "__init__", describe, expects=("self", "gm"))


def overwritten_inputs(forward: torch.fx.Graph) -> set[torch.fx.Node]:
    inputs = [node for node in forward.nodes if node.op == "placeholder"]
    found = {node.args[0] for node in forward.nodes if node.target is torch.ops.aten.copy_.default}
    described = _inputs.get()
    if described is not None and len(described) == len(inputs):
        found.update(node for node, info in zip(inputs, described) if info.mutates_data)
    return found.intersection(inputs)
