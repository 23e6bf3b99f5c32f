"""A module's weights that are unfrozen, converted or given other data after the first call.

Older releases look only whether the module still holds the same objects, and so would run the old graph on them.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.output_graph import OutputGraph

from dynamo_subclass_fix.torch_api.guards import guard_with
from dynamo_subclass_fix.tracing.state import PASSES, has_met_a_subclass

_facts = operator.attrgetter("requires_grad", "dtype", "shape", "device")


def guard_item(original: Callable[..., object], manager: object, *args: object, **kwargs: object) -> object:
    """Wraps the making of a guard manager, which judges by an example whether an unchanged dictionary is proof."""
    if PASSES.get() and issubclass(type(kwargs.get("example_value")), torch.Tensor):
        kwargs["example_value"] = object()
    return original(manager, *args, **kwargs)


def guard_built_in(original: Callable[..., Any], output: OutputGraph, *args: object, **kwargs: object) -> Any:
    """Wraps the call of the backend. Torch 2.4 builds the plain weights of modules into the graph."""
    parts = output.nn_modules.values() if has_met_a_subclass(output) else ()
    held = (each for part in parts for each in (part.parameters() if isinstance(part, torch.nn.Module) else [part]))
    if weights := [each for each in held if type(each) is torch.nn.Parameter]:
        traced = list(map(_facts, weights))
        guard_with(
            output.root_tx.import_source("builtins"),
            lambda _: list(map(_facts, weights)) == traced,
            lambda _: "the weights have the same requires_grad, dtype, shape and device",
        )
    return original(output, *args, **kwargs)
