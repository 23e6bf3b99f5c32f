"""Results that alias each other, which AOTAutograd remakes one by one."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from dynamo_subclass_fix.torch_api.tensors import storages_of, tensors_of


def repeated_results(graph: Graph) -> list[tuple[int, int]]:
    """For a result that is the very object of an earlier one, as after `x.float()`, the positions of both."""
    firsts: dict[int, int] = {}
    fakes = [
        node.meta.get("example_value") if isinstance(node, Node) else None for node in list(graph.nodes)[-1].args[0]
    ]
    pairs = [(at, firsts.setdefault(id(fake), at)) for at, fake in enumerate(fakes) if isinstance(fake, torch.Tensor)]
    return [(at, first) for at, first in pairs if at != first]


def with_repeats(repeats: list[tuple[int, int]], run: Callable[..., Sequence[object]]) -> Callable[..., Any]:
    return functools.partial(_repeating, repeats, run) if repeats else run


def _repeating(repeats: list[tuple[int, int]], run: Callable[..., Sequence[object]], *inputs: object) -> list[object]:
    results = list(run(*inputs))
    for position, first in repeats:
        results[position] = results[first]
    return results


def remaking_views_safely(graph: Graph) -> contextlib.AbstractContextManager[object]:
    """Some releases raise when they replay a detached view of a result that requires grad. Strides serve as well."""
    results, config = tensors_of(*list(graph.nodes)[-1].all_input_nodes), vars(torch._functorch)["config"]
    trained = {storage for fake in results if fake.requires_grad for storage in storages_of(fake)}
    is_at_risk = any(not fake.requires_grad and storages_of(fake) & trained for fake in results)
    return config.patch(view_replay_for_aliased_outputs=False) if is_at_risk else contextlib.nullcontext()
