"""The plain aliases that a compiled graph is given in place of instances, so that no override fires twice."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import Graph, Node

from dynamo_subclass_fix.torch_api.autograd import MARKS_WRITTEN_INPUTS_DIRTY, with_history_of
from dynamo_subclass_fix.torch_api.copies import copied_by
from dynamo_subclass_fix.torch_api.tensors import base_of, is_trained_leaf, memory_of, tensor_property, tensors_of
from dynamo_subclass_fix.tracing.classes import is_inert_parameter

Result = TypeVar("Result")
#: Quantised weights override these, and torch calls them on an input only where the graph says so.
MOVES = frozenset(("to", "cpu", "cuda", "xpu"))
_as_subclass = Tensor.as_subclass


class Likeness(torch.nn.Parameter):
    """An alias for a custom operator. It computes as a plain tensor, and answers all else as the instance does.

    It is a Parameter because AOTAutograd's checks reject any other class that they do not know.
    """

    __slots__ = ("_instance",)
    _instance: Tensor

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._instance)

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_instance"), name)

    def detach(self) -> Tensor:
        """AOTAutograd detaches an input that gets no gradient, before the operator is given it."""
        if not sys._getframe(1).f_globals.get("__name__", "").startswith("torch._functorch."):
            return Tensor.detach(self)
        return _like(self._instance, Tensor._make_subclass(Likeness, self))


def is_noticed(instance: Tensor) -> bool:
    """Whether torch would tell it from a plain parameter. AOTAutograd detaches a view before it saves it."""
    with torch._C.DisableTorchFunction():
        return not is_inert_parameter(type(instance)) or Tensor._is_view(instance)


def inputs_behind_operands(graph: Graph) -> set[Node]:
    """Those that a custom operator would get in place of `w.data` or `w.clone()`, once Inductor has dropped that."""
    operators = (node for node in graph.nodes if is_custom_operator(node.target))
    waiting, seen = [operand for node in operators for operand in node.all_input_nodes], set[Node]()
    while waiting:
        if (source := _original_of(waiting.pop())) is not None and source not in seen:
            seen.add(source)
            waiting.append(source)
    return {node for node in seen if node.op == "placeholder"}


def is_custom_operator(target: object) -> bool:
    return isinstance(target, (OpOverload, OpOverloadPacket)) and not str(target).startswith(("aten.", "prims."))


def _original_of(node: Node) -> Node | None:
    """What it is a view or a mere copy of."""
    first = next(iter(node.all_input_nodes), None)
    is_view = first is not None and len(tensors_of(node, first)) == 2 and memory_of(node) & memory_of(first)
    return first if is_view else copied_by(node)


def alias_of(instance: Tensor, is_likeness: bool) -> Tensor:
    if not is_likeness:
        return _as_subclass(instance, Tensor)
    return _like(instance, _as_subclass(instance, Likeness))


def _like(instance: Tensor, likeness: Likeness) -> Likeness:
    likeness._instance, likeness.__dict__ = instance, object.__getattribute__(instance, "__dict__")
    return likeness


class Aliases:
    def __init__(
        self,
        places: Collection[int],
        likenesses: Collection[int] = (),
        detached: Collection[int] = (),
        written: Collection[int] = (),
        needs_grad_mode: bool = True,
    ) -> None:
        """Each collection holds places among the graph's inputs."""
        self._written = [place for place in places if place in written]
        self._places = [(place, place in likenesses) for place in places if place not in detached]
        self._detached = [(place, place in likenesses) for place in places if place in detached]
        self._needs_grad_mode = needs_grad_mode

    def of(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if self._needs_grad_mode and not torch.is_grad_enabled():  # The graph turns it on, and needs their history.
            with torch.enable_grad():
                return self.of(inputs)
        aliases = list(inputs)
        for place, is_likeness in self._places:
            aliases[place] = alias_of(inputs[place], is_likeness)
        for place in self._written:
            # After a write, a view takes its history from its base, and so would pass by a leaf that is a view itself.
            alias = aliases[place]
            is_passed_by = alias.requires_grad and not tensor_property(base_of(alias), "requires_grad")
            # Autograd lets no function with several results mark a view as written.
            if is_passed_by or (MARKS_WRITTEN_INPUTS_DIRTY and is_trained_leaf(inputs[place])):
                own = with_history_of(alias, alias)
                aliases[place] = _like(inputs[place], _as_subclass(own, Likeness)) if type(alias) is Likeness else own
        for place, is_likeness in self._detached:
            alias = Tensor._make_subclass(Likeness if is_likeness else Tensor, inputs[place])
            aliases[place] = _like(inputs[place], alias) if isinstance(alias, Likeness) else alias
        return aliases

    def call(self, compiled: Callable[..., Result], *inputs: Tensor) -> Result:
        return compiled(*self.of(inputs))
