"""The inputs of a graph of which eager's autocast would keep a cast: trained leaves in full precision."""

from __future__ import annotations

import types
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, Node

from dynamo_subclass_fix.torch_api.autograd import body_of, is_checkpoint_node, is_function_node
from dynamo_subclass_fix.torch_api.operators import has_autocast_rule
from dynamo_subclass_fix.torch_api.targets import bare_name, called_name, memory_written_by
from dynamo_subclass_fix.torch_api.tensors import is_trained_leaf, memory_of, tensors_of
from dynamo_subclass_fix.tracing.mentions import names_used


class CastLeaf(NamedTuple):
    place: int
    device: torch.device
    dtype: torch.dtype
    #: Whether the graph needs nothing of it but the cast.
    is_only_cast: bool
    is_written_first: bool


class _History:
    """By memory, what a graph does to the leaves that it casts, in order."""

    def __init__(self, graph: Graph) -> None:
        self.dtypes: dict[int, torch.dtype] = {}
        self.casting: set[Node] = set()
        self.written_first: set[int] = set()
        self.written_later: set[int] = set()
        self.has_outdated_use = False
        steps = list(_steps_of(graph, [True]))
        casts = {node: found for node, is_caching in steps if is_caching and (found := _casts_by(node))}
        for node, _ in steps if casts else ():
            for memory in memory_written_by([node]):
                (self.written_later if memory in self.dtypes else self.written_first).add(memory)
            if node in casts:
                self.casting.add(node)
                self.has_outdated_use |= not self.written_later.isdisjoint(casts[node])
                self.dtypes.update(casts[node])


def outdates_a_cast(graph: Graph) -> bool:
    """Whether it writes to a leaf between two uses, or before and after one, so that no call shows what was cast."""
    history = _History(graph)
    return history.has_outdated_use or bool(history.written_first & history.written_later)


def cast_leaves(graph: Graph) -> Iterator[CastLeaf]:
    history = _History(graph)
    for place, node in enumerate(each for each in graph.nodes if history.dtypes and each.op == "placeholder"):
        fake = node.meta.get("example_value")
        for memory in memory_of(node) & history.dtypes.keys() if _is_kept_if_cast(fake) else ():
            is_written_first = memory in history.written_first
            if not (is_written_first and memory in history.written_later):
                users = filter(tensors_of, node.users)
                is_only_cast = all(user in history.casting and _is_autocast(called_name(user), user) for user in users)
                yield CastLeaf(
                    place, tensors_of(node)[0].device, history.dtypes[memory], is_only_cast, is_written_first
                )


def _steps_of(graph: Graph, caching: list[bool]) -> Iterator[tuple[Node, bool]]:
    """Each with whether the graph leaves autocast's cache on for it. A body stands in place of its call."""
    for node in graph.nodes:
        if is_checkpoint_node(node) or is_function_node(node):
            yield from _steps_of(body_of(node), caching)
        elif node.op == "call_function" and bare_name(node) == "enter_autocast":
            caching.append(caching[-1] if node.args[3] is None else bool(node.args[3]))
        elif node.op == "call_function" and bare_name(node) == "exit_autocast" and caching[1:]:
            caching.pop()
        elif node.op.startswith("call_"):
            yield node, caching[-1]


def _casts_by(node: Node) -> dict[int, torch.dtype]:
    """The memory of the operands that autocast may have cast and kept."""
    lower = [fake.dtype for fake in tensors_of(node) if fake.dtype in (torch.float16, torch.bfloat16)]
    leaves = [each for each in node.all_input_nodes if lower and _is_kept_if_cast(each.meta.get("example_value"))]
    if leaves and (_is_autocast(called_name(node), node) or _may_pass_on_to_autocast(node)):
        return dict.fromkeys(memory_of(*leaves), lower[0])
    return {}


def _is_kept_if_cast(fake: object) -> bool:
    return type(fake) is FakeTensor and fake.dtype is torch.float32 and is_trained_leaf(fake) and not fake._is_view()


def _is_autocast(name: str, step: Node) -> bool:
    return has_autocast_rule("matmul" if name.endswith(("matmul", "matmul__")) else name, tensors_of(step)[0].device)


def _may_pass_on_to_autocast(node: Node) -> bool:
    """Whether it consists of other steps, which may be given the leaf itself."""
    if isinstance(node.target, types.FunctionType):
        return any(_is_autocast(name, node) for name in names_used(node.target))
    return node.op == "call_module" or called_name(node).endswith(("_cell", "multi_dot"))
