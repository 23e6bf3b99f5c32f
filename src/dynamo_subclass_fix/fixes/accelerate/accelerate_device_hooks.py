"""Trace a model that has accelerate's device hooks, which transformers puts on an int8 model even on one device.

The hooks ask `hasattr` of each call's keyword arguments, and the type of each field of a `ModelOutput`, absent ones
included. They also replace each module's `forward`, after which Dynamo treats a `ModuleList` as an ordinary object,
and cannot build the new list that slicing it makes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.variables import ConstDictVariable, SliceVariable, TupleVariable, UnspecializedNNModuleVariable
from torch._dynamo.variables.dicts import CustomizedDictVariable

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.trackers import Arguments, Keywords, Translator, const


def install(seams: Seams) -> None:
    seams.wrap(ConstDictVariable, "call_hasattr", _call_hasattr, expects=("self", "tx", "name"))
    seams.wrap(CustomizedDictVariable, "var_getattr", _get_field, expects=("self", "tx", "name"))
    seams.wrap(UnspecializedNNModuleVariable, "call_method", _call_method, expects=("self", "tx", "name", "args"))


def _call_hasattr(original: Callable[..., object], self: ConstDictVariable, tx: Translator, name: str) -> object:
    if self.python_type() is not dict:  # Instances of its subclasses may have attributes of their own.
        return original(self, tx, name)
    return const(hasattr({}, name))


def _get_field(original: Callable[..., object], self: CustomizedDictVariable, tx: Translator, name: str) -> object:
    field = getattr(self.user_cls, "__dataclass_fields__", {}).get(name)
    if field is not None and field.default is None and const(name) not in self:
        return const(None)
    return original(self, tx, name)


def _call_method(
    original: Callable[..., object], self: Any, tx: Translator, name: str, args: Arguments, kwargs: Keywords
) -> object:
    is_slice = name == "__getitem__" and isinstance(args[0], SliceVariable) and args[0].is_python_constant()
    # A tuple will do for a slice that is only looped over.
    is_looped_over = is_slice and tx.next_instruction.opname == "GET_ITER"
    if is_looped_over and self.python_type() is torch.nn.ModuleList and self.source:
        return TupleVariable(self.unpack_var_sequence(tx)[args[0].as_python_constant()])
    return original(self, tx, name, args, kwargs)
