"""Trace a model that has accelerate's device hooks, which transformers puts on an int8 model even on one device.

The hooks ask `hasattr` of each call's keyword arguments, and the type of each field of a `ModelOutput`, absent ones
included. They also replace each module's `forward`, after which Dynamo treats a `ModuleList` as an ordinary object,
and cannot build the new list that slicing it makes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.variables import (
    ConstantVariable,
    ConstDictVariable,
    SliceVariable,
    TupleVariable,
    UnspecializedNNModuleVariable,
)
from torch._dynamo.variables.dicts import CustomizedDictVariable

from dynamo_subclass_fix.patching.seams import Seams


def install(seams: Seams) -> None:
    seams.wrap(ConstDictVariable, "call_hasattr", _call_hasattr, expects=("self", "tx", "name"))
    seams.wrap(CustomizedDictVariable, "var_getattr", _get_field, expects=("self", "tx", "name"))
    seams.wrap(UnspecializedNNModuleVariable, "call_method", _call_method, expects=("self", "tx", "name", "args"))


def _call_hasattr(original: Callable[..., Any], self: Any, tx: Any, name: str) -> Any:
    if self.python_type() is not dict:  # Instances of its subclasses may have attributes of their own.
        return original(self, tx, name)
    return ConstantVariable.create(hasattr({}, name))


def _get_field(original: Callable[..., Any], self: Any, tx: Any, name: str) -> Any:
    field = getattr(self.user_cls, "__dataclass_fields__", {}).get(name)
    if field is not None and field.default is None and ConstantVariable.create(name) not in self:
        return ConstantVariable.create(None)
    return original(self, tx, name)


def _call_method(original: Callable[..., Any], self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    is_slice = name == "__getitem__" and isinstance(args[0], SliceVariable) and args[0].is_python_constant()
    # A tuple will do for a slice that is only looped over.
    if is_slice and self.python_type() is torch.nn.ModuleList and self.source and _is_looped_over(tx):
        return TupleVariable(self.unpack_var_sequence(tx)[args[0].as_python_constant()])
    return original(self, tx, name, args, kwargs)


def _is_looped_over(tx: Any) -> bool:
    return tx.instructions[tx.instruction_pointer].opname == "GET_ITER"
