"""Results that alias each other, which AOTAutograd remakes one by one."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, Node

from dynamo_subclass_fix.torch_api.copies import copied_by
from dynamo_subclass_fix.torch_api.tensors import memory_of, storages_of


class Repeat(NamedTuple):
    """A result in the memory of an earlier one, with the positions of both."""

    position: int
    first: int
    #: Whether it is that very object, as after `x.float()`. After `x.detach()` it is not, though Inductor says so.
    is_same: bool


def repeated_results(graph: Graph) -> list[Repeat]:
    by_fake: dict[int, int] = {}
    by_memory: dict[object, list[int]] = collections.defaultdict(list)
    repeats = []
    for at, node in enumerate(list(graph.nodes)[-1].args[0]):
        if not isinstance(fake := node.meta.get("example_value") if isinstance(node, Node) else None, torch.Tensor):
            continue
        if (first := by_fake.setdefault(id(fake), at)) != at:
            repeats.append(Repeat(at, first, is_same=True))
        elif type(fake) is FakeTensor and not fake.requires_grad and fake.layout is torch.strided:
            sharers = by_memory[frozenset(storages_of(fake)), str((fake.shape, fake.storage_offset()))]
            repeats += [Repeat(at, each, is_same=False) for each in sharers]
            sharers.append(at)
    return repeats


def copied_results(graph: Graph) -> list[tuple[int, int]]:
    """The position of each result that is a mere copy of another, as is `y + 0`, and the position of that other."""
    results = [(at, node) for at, node in enumerate(list(graph.nodes)[-1].args[0]) if isinstance(node, Node)]
    dense = [(at, node) for at, node in results if type(node.meta.get("example_value")) is FakeTensor]
    places = {storage: at for at, node in dense for storage in memory_of(node)}
    pairs = []
    for at, node in dense:
        step: Node | None = node
        while step is not None and (step := copied_by(step)) is not None:
            pairs += [(at, places[each]) for each in memory_of(step) - memory_of(node) if each in places]
    return pairs


def with_copies(pairs: list[tuple[int, int]], run: Callable[..., Sequence[Any]]) -> Callable[..., Any]:
    """Inductor may drop such a step, and return one memory twice."""

    def run_and_copy(*inputs: object) -> list[object]:
        results = list(run(*inputs))
        for copy, original in pairs:
            if storages_of(results[copy]) & storages_of(results[original]):
                results[copy] = results[copy].clone()
        return results

    return run_and_copy if pairs else run


def with_repeats(repeats: list[Repeat], run: Callable[..., Sequence[Any]]) -> Callable[..., Any]:
    return functools.partial(_repeating, repeats, run) if repeats else run


def _repeating(repeats: list[Repeat], run: Callable[..., Sequence[Any]], *inputs: object) -> list[object]:
    results = list(run(*inputs))
    for position, first, is_same in repeats:
        if is_same:
            results[position] = results[first]
        elif results[position] is results[first]:
            results[position] = results[first].detach()
    return results
