"""Leaves the `_version` of each input where eager would. A compiled graph counts one or two for any kind of write.

Autograd compares it before a backward pass, and programs key their caches on it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.output_graph import OutputGraph

from dynamo_subclass_fix.torch_api.tensors import storages_of, tensors_of, times_written
from dynamo_subclass_fix.tracing.backward.saved import SavedTensors
from dynamo_subclass_fix.tracing.boundary.sharing import written_inputs
from dynamo_subclass_fix.tracing.state import state_of


def eagers_counts(output: OutputGraph) -> list[tuple[int, int]]:
    """For inputs that are written, their place and the number of writes that eager counts."""
    stand_ins, written, counts = state_of(output).stand_ins, written_inputs(output), []
    inputs = [node for node in output.root_tracer.graph.nodes if node.op == "placeholder"]
    instances = (node for node in written if id(node.meta["grapharg"].example) in stand_ins)
    theirs = {storage for fake in tensors_of(*instances) for storage in storages_of(fake)}
    for place, node in enumerate(inputs):
        count, is_plain = times_written(node), type(node.meta["grapharg"].example) in (Tensor, torch.nn.Parameter)
        is_ours = is_plain and node in written and (count == 0 or bool(storages_of(tensors_of(node)[0]) & theirs))
        if not is_ours or count is None:
            continue
        # The compiled backward pass may have saved the input under the version that the graph has given it.
        if SavedTensors.of(output).first_to_save(node.meta["example_value"]) is None:
            counts.append((place, count))
    return counts


def with_versions(counts: list[tuple[int, int]], run: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(_counting, counts, run) if counts else run


def _counting(counts: list[tuple[int, int]], run: Callable[..., object], *inputs: Tensor) -> object:
    aliases = ((Tensor._make_subclass(Tensor, inputs[place]), count) for place, count in counts)
    targets = [(alias, alias._version + count) for alias, count in aliases if not alias.is_inference()]
    with contextlib.ExitStack() as versions:
        for alias, _ in targets:
            versions.enter_context(torch.autograd._unsafe_preserve_version_counter(alias))
        results = run(*inputs)
    for alias, version in targets:  # Inputs may share a counter.
        for _ in range(version - alias._version):
            torch.autograd.graph.increment_version(alias)
    return results
