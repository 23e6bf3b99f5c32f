"""Which of its arguments a node of Dynamo's graph writes to, in whatever way the program spells the write."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import Graph, Node, map_arg

from dynamo_subclass_fix.torch_api.schemas import written_names
from dynamo_subclass_fix.torch_api.tensors import memory_of

_IN_PLACE = "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul".split()  # noqa: SIM905
_WRITING_OPERATORS = {operator.setitem, *(getattr(operator, f"i{name}") for name in _IN_PLACE)}
_WRITING_METHODS = {"__setitem__", *(f"__i{name}__" for name in _IN_PLACE)}
_PRODUCTS = {"matmul", "rmatmul", "linear", "bilinear", "einsum", "tensordot", "dot", "inner"}
_PRODUCTS |= {"mm", "bmm", "mv", "addmm", "baddbmm", "addbmm", "addmv", "scaled_dot_product_attention"}
_WRITTEN_WITHIN = "dynamo_subclass_fix: memory written within"
_STATISTICS = ("running_mean", "running_var")
#: The parameters by which torch's functions are told to write, each with those that they then write to.
_SWITCHES = {"inplace": ("input",), "max_norm": ("weight",), "training": _STATISTICS, "use_input_stats": _STATISTICS}


def called_name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def bare_name(node: Node) -> str:
    """That of its target, without an overload or the underscores of a special or an in-place form."""
    return called_name(node).strip("_")


def is_product(node: Node) -> bool:
    """Such a step needs operands of one dtype, and autocast lowers its precision."""
    name = bare_name(node) if node.op.startswith("call_") else ""  # An input is named after what made it.
    return name in _PRODUCTS or (name.startswith("conv") and not name.startswith("convert"))


def is_writing(node: Node) -> bool:
    return bool(targets_of(node))


def targets_of(node: Node) -> list[Node]:
    """What one of torch's layers writes within itself shows only in the versions of the fakes."""
    if node.op not in ("call_function", "call_method"):
        return []
    if memory := node.meta.get(_WRITTEN_WITHIN):
        return [each for each in node.all_input_nodes if memory & memory_of(each)]
    written: list[Any] = []
    if not _is_declared(node.target):
        written += [node.kwargs["out"]] if "out" in node.kwargs else []
        written += (node.args[:1] or node.all_input_nodes[:1]) if is_in_place(node) else []
    if isinstance(function := node.target, types.FunctionType):
        if not _SWITCHES.keys().isdisjoint(names := function.__code__.co_varnames[: function.__code__.co_argcount]):
            defaults = dict(zip(reversed(names), reversed(function.__defaults__ or ())))
            written += _switched_on({**defaults, **dict(zip(names, node.args)), **node.kwargs})
    else:
        for names, declared in _signatures(function if _is_declared(function) else called_name(node)):
            given = {**dict(zip(names, node.args)), **node.kwargs}
            written += [*map(given.get, declared), *_switched_on(given)]
    found: dict[Node, None] = {}
    if written:
        map_arg(written, found.setdefault)
    return list(found)


def note_writes_of_body(call: Node, body: Graph) -> None:
    """A node does not lead to its subgraph while the graph is traced."""
    if memory := memory_written_by(body.nodes):
        call.meta[_WRITTEN_WITHIN] = memory


def memory_written_by(nodes: Iterable[Node]) -> set[int]:
    return memory_of(*(target for node in nodes for target in targets_of(node)))


def is_in_place(node: Node) -> bool:
    """Whether its name tells that it changes its first argument."""
    name = called_name(node)
    is_marked = name.endswith("_") and name not in ("and_", "or_") and not name.endswith("__")
    return is_marked or name in _WRITING_METHODS or node.target in _WRITING_OPERATORS


def is_reshaping(write: Node) -> bool:
    """Whether it gives its target other sizes, strides or memory, as when Dynamo assigns a plain tensor's `.data`."""
    packet = getattr(torch.ops.aten, called_name(write), None)
    return isinstance(packet, OpOverloadPacket) and any(torch.Tag.inplace_view in o.tags for o in _overloads(packet))


def _is_declared(target: object) -> bool:
    """Whether it is an operator whose schema says all. ATen's packets also hold overloads for TorchScript's lists."""
    if isinstance(target, OpOverloadPacket):
        return not str(target).startswith("aten.")
    return isinstance(target, OpOverload)


def _overloads(packet: OpOverloadPacket) -> list[OpOverload]:
    return [getattr(packet, name) for name in packet.overloads()]


@functools.lru_cache(maxsize=1024)
def _signatures(callee: Any) -> list[tuple[tuple[str, ...], list[str]]]:
    """For an operator or the name of a function, the parameters of each form that may write, and those it declares."""
    if is_named := isinstance(callee, str):
        callee = getattr(getattr(torch.ops.aten, callee, None), "default", None)
    forms = _overloads(callee) if isinstance(callee, OpOverloadPacket) else [callee]
    found = []
    for form in (form for form in forms if isinstance(form, OpOverload)):
        names = tuple(argument.name for argument in form._schema.arguments)
        # A function's name tells of its first argument better: `retain_grad` declares a write.
        declared = [name for name in written_names(form) if name not in (*_STATISTICS, *names[:is_named])]
        if declared or not _SWITCHES.keys().isdisjoint(names):
            found.append((names, declared))
    return found


def _switched_on(given: Mapping[str, object]) -> list[object]:
    return [given.get(name) for switch, names in _SWITCHES.items() if given.get(switch) for name in names]


@contextlib.contextmanager
def new_nodes(graph: Graph) -> Iterator[list[Node]]:
    """A list that has those which were added in here, the last first, once this ends."""
    last, added = next(iter(reversed(graph.nodes)), None), list[Node]()
    yield added
    added += itertools.takewhile(lambda node: node is not last, reversed(graph.nodes))
