"""Results that alias each other, which AOTAutograd remakes one by one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node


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
