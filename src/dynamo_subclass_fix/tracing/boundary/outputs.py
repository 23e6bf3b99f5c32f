"""Instances that the traced code made, which become objects after the graph has run."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.variables import VariableTracker

from dynamo_subclass_fix.torch_api.bytecode import emit_call, emit_pop
from dynamo_subclass_fix.torch_api.frames import never_a_root_frame
from dynamo_subclass_fix.torch_api.tensors import is_no_grad_view
from dynamo_subclass_fix.torch_api.trackers import const, is_a, new_tuple, pin
from dynamo_subclass_fix.tracing.boundary.journal import make_writes, pack_write
from dynamo_subclass_fix.tracing.boundary.stand_ins import has_history
from dynamo_subclass_fix.tracing.trackers import Instance, fake_of


@never_a_root_frame
def _rebuild(values: Tensor, cls: type, is_detached: bool, keeps_history: bool) -> Tensor:
    """The grad mode at the end of the graph need not be the one in which the program made the object."""
    with torch._C.DisableTorchFunction():
        if is_detached and not values.requires_grad:
            return Tensor._make_subclass(cls, values, False)
        was_enabled = torch.is_grad_enabled()
        torch._C._set_grad_enabled(keeps_history)
        try:
            # The backward of `view_as` makes a plain tensor of a gradient that has a class, as AOTAutograd needs.
            return Tensor.as_subclass(values.view_as(values) if values.requires_grad else values, cls)
        finally:
            torch._C._set_grad_enabled(was_enabled)


def _keeps_history(instance: Instance) -> bool:
    """A view that was made under `no_grad()` has none, although it may require grad. Any other view may gain one."""
    fake = fake_of(instance)
    return not (fake.requires_grad and is_no_grad_view(fake)) or has_history(fake)


def generate(original: Callable[..., None], codegen: PyCodegen, value: object, *args: object, **kwargs: object) -> None:
    """Make each new instance once, with its attributes. Torch would make one for each use, without them."""
    instance = value.unwrap() if is_a(value, VariableTracker) else None
    if not is_a(instance, Instance) or instance.real is not None:
        return original(codegen, value, *args, **kwargs)
    if codegen.tempvars.get(instance) is None:
        facts = const(instance.is_detached), const(_keeps_history(instance))
        emit_call(codegen, _rebuild, instance.plain(), pin(codegen.tx, instance.class_type), *facts)
        codegen.add_cache(instance)
        state = {**instance.entries, **instance.fields}
        if instance.namespace is not None:
            state["__dict__"] = instance.namespace
        if writes := [pack_write(instance, name, item) for name, item in state.items() if item is not None]:
            emit_call(codegen, make_writes, new_tuple(writes))
            emit_pop(codegen)
    codegen.extend_output([codegen.create_load(codegen.tempvars[instance])])
    return None
