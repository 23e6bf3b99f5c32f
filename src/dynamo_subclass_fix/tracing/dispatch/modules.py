"""Modules that Dynamo has specialised on: always on 2.4, and later with `inline_inbuilt_nn_modules=False`."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.variables.base import VariableTracker

from dynamo_subclass_fix.torch_api.sources import unspecialised
from dynamo_subclass_fix.torch_api.trackers import Arguments, Keywords, Translator
from dynamo_subclass_fix.tracing.classes import is_traced_class
from dynamo_subclass_fix.tracing.trackers import instances_in


def call_module(
    original: Callable[..., VariableTracker], tracker: Any, tx: Translator, args: Arguments, kwargs: Keywords
) -> VariableTracker:
    """Torch's own layers become one `call_module` node, inside which we would see no instance. Trace into them."""
    module = tx.output.get_submodule(tracker.module_key)
    is_one_node = type(module).__module__.startswith(("torch.nn.", "torch.ao.")) and not isinstance(
        module, torch.nn.Sequential
    )
    if tx.output.export or not is_one_node or not (instances_in(args, kwargs) or _holds_instance(module)):
        return original(tracker, tx, args, kwargs)
    return variables.UnspecializedNNModuleVariable(module, source=unspecialised(tracker.source)).call_function(
        tx, args, kwargs
    )


def _holds_instance(module: torch.nn.Module) -> bool:
    held = (itertools.chain(m._parameters.values(), m._buffers.values(), vars(m).values()) for m in module.modules())
    return any(is_traced_class(type(value)) for value in itertools.chain.from_iterable(held))
