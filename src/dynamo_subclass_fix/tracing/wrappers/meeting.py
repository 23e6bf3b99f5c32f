"""What a graph's first wrapper sets going, and what must be cleared away afterwards."""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.output_graph import OutputGraph

from dynamo_subclass_fix.torch_api.frames import never_a_root_frame
from dynamo_subclass_fix.tracing.classes import is_users_wrapper
from dynamo_subclass_fix.tracing.state import state_of
from dynamo_subclass_fix.tracing.wrappers.old_releases import drop_references_of_guards


def note_wrapper(output: OutputGraph, cls: type) -> None:
    state = state_of(output)
    if not state.has_wrappers:
        state.last_steps.append(functools.partial(_drop_weak_references, output, output.fake_mode))
    state.has_wrappers, state.classes[cls] = True, None


def _drop_weak_references(output: OutputGraph, first_mode: Any) -> None:
    """`swap_tensors`, and so `Module.to`, refuses a tensor that has any. The backend has a fake mode of its own."""
    drop_references_of_guards(output)
    context: Any = output.tracing_context
    modes = filter(None, (first_mode, context.fake_mode))
    tables = [mode.fake_tensor_converter.meta_converter.describer.lookup_tensor for mode in modes]
    for table in (*tables, context.tensor_to_context, getattr(output, "tensor_weakref_to_sizes_strides", {})):
        for tensor in [tensor for tensor in table if is_users_wrapper(type(tensor))]:
            del table[tensor]


@never_a_root_frame
def swap_tensors(original: Callable[..., None], t1: Tensor, t2: Tensor) -> None:
    """The last of the compiler's references lie in garbage that has cycles."""
    if weakref.getweakrefcount(t1) or weakref.getweakrefcount(t2):
        _collect_for(type(t1), type(t2))
    original(t1, t2)


@torch._dynamo.disable
def _collect_for(*classes: type) -> None:
    if any(map(is_users_wrapper, classes)):
        gc.collect()
