"""Hooks that a module gains after it has been compiled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import UnspecializedNNModuleVariable
from torch._guards import Guard

from dynamo_subclass_fix.torch_api.trackers import is_a
from dynamo_subclass_fix.tracing.state import has_met_a_subclass


def guard_hooks(original: Callable[..., None], builder: Any, guard: Guard) -> None:
    """By default Dynamo goes on without a module's first hook, if that is registered after the first call."""
    if has_met_a_subclass(builder.check_fn_manager.output_graph):
        builder.SEQUENCE_LENGTH(guard)
    else:
        original(builder, guard)


def guard_global_hooks(output: OutputGraph) -> None:
    """From 2.8, Dynamo does the same with the first hook that is registered for all modules."""
    if any(is_a(each, UnspecializedNNModuleVariable) for each in output.side_effects.id_to_variable.values()):
        module = output.root_tx.import_source(torch.nn.Module.__module__)
        for kind in ("forward", "forward_pre", "backward", "backward_pre"):
            install_guard(AttrSource(module, f"_global_{kind}_hooks").make_guard(GuardBuilder.SEQUENCE_LENGTH))
