"""Recognise, in Dynamo's graph, a number that comes from `.item()` by plain arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

_SYMBOLS = (torch.SymBool, torch.SymInt, torch.SymFloat)
_NUMBERS = (bool, int, float, *_SYMBOLS)
#: A formula is walked recursively, and a shared part once for each use.
_MOST_PARTS = 100


def example_of(operand: object) -> Any:
    return operand.meta.get("example_value") if isinstance(operand, fx.Node) else operand


def is_item(node: fx.Node) -> bool:
    """Of a plain tensor. A float argument is traced as an `.item()` too, but Dynamo knows its value."""
    if (node.op, node.target) != ("call_method", "item") or not isinstance(example_of(node), _SYMBOLS):
        return False
    return type(example_of(node.args[0])) is FakeTensor and bool(free_unbacked_symbols(example_of(node)))


def is_arithmetic(node: fx.Node) -> bool:
    is_call = node.op in ("call_function", "call_method") and bool(node.args) and not node.kwargs
    return is_call and all(isinstance(example_of(operand), _NUMBERS) for operand in node.args)


def function_of(arithmetic: fx.Node) -> Callable[..., object]:
    target = arithmetic.target
    return target if callable(target) else lambda number, *others: getattr(number, target)(*others)


def comes_from_items(node: fx.Node) -> bool:
    parts = [node]
    for part in parts:
        if is_arithmetic(part):
            parts += [operand for operand in part.args if isinstance(operand, fx.Node)]
        if len(parts) > _MOST_PARTS:
            return False
    return any(map(is_item, parts))
