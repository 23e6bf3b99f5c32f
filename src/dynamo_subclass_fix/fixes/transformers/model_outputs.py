"""The methods and properties of a `ModelOutput`, on the releases that model it as a special dictionary."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable

import torch
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.variables import ConstDictVariable, SuperVariable, VariableTracker
from torch._dynamo.variables.dicts import CustomizedDictVariable

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.trackers import GETATTR_HOOK, Arguments, Keywords, Original, Translator, pin, pinned

_METHOD_CALL = ("self", "tx", "name", "args", "kwargs")


def trace_their_methods(seams: Seams) -> None:
    seams.wrap(CustomizedDictVariable, "call_method", _call_output_method, _METHOD_CALL)
    seams.wrap(CustomizedDictVariable, GETATTR_HOOK, _read_output, ("self", "tx", "name"))
    seams.wrap(SuperVariable, "call_method", _call_inherited, _METHOD_CALL)
    seams.wrap(CustomizedDictVariable, "reconstruct", _rebuild, ("self", "codegen"))


def _rebuild(original: Callable[..., None], output: CustomizedDictVariable, codegen: PyCodegen) -> None:
    """Dynamo's code for this reads a global `torch`, which the module of the compiled function need not have."""
    start = len(codegen.get_instructions())
    original(output, codegen)
    if "torch" not in codegen.tx.output.global_scope:
        name = pin(codegen.tx, torch).global_name
        codegen.tx.output.update_co_names(name)
        for instruction in codegen.get_instructions()[start:]:
            if (instruction.opname, instruction.argval) == ("LOAD_GLOBAL", "torch"):
                instruction.argval = name


def _call_inherited(
    original: Original, parent: SuperVariable, tx: Translator, name: str, args: Arguments, kwargs: Keywords
) -> VariableTracker:
    output = parent.objvar and parent.objvar.realize()
    is_reading = name in ("get", "__contains__") and isinstance(output, CustomizedDictVariable)
    if is_reading and _is_model_output(output):
        inherited = getattr(super(parent.typevar.as_python_constant(), output.user_cls), name)
        if inherited is getattr(dict, name):
            return ConstDictVariable.call_method(output, tx, name, args, kwargs)
    return original(parent, tx, name, args, kwargs)


def _call_output_method(
    original: Original,
    output: CustomizedDictVariable,
    tx: Translator,
    name: str,
    args: Arguments,
    kwargs: Keywords,
) -> VariableTracker:
    """Dynamo knows the methods that a `ModelOutput` once had by name, and refuses the others."""
    method = inspect.getattr_static(output.user_cls, name, None)
    if name in ("__setattr__", "__setitem__") and output.source is not None and _is_model_output(output):
        # Dynamo would lose the write, even one of the constructor's after a break in its caller.
        break_graph(Cause.MODEL_OUTPUT_WRITE, f"a {output.user_cls.__name__} from outside the graph is written to")
    if not _is_model_output(output) or (name.startswith("__") and name != "__contains__"):
        return original(output, tx, name, args, kwargs)
    if isinstance(method, staticmethod):
        return pinned(tx, method.__func__).call_function(tx, list(args), kwargs)
    if isinstance(method, types.FunctionType):
        return pinned(tx, method).call_function(tx, [output, *args], kwargs)
    return original(output, tx, name, args, kwargs)


def _read_output(original: Original, output: CustomizedDictVariable, tx: Translator, name: str) -> VariableTracker:
    found = inspect.getattr_static(output.user_cls, name, None)
    if _is_model_output(output) and isinstance(found, property):
        return pinned(tx, found.fget).call_function(tx, [output], {})
    return original(output, tx, name)


def _is_model_output(output: CustomizedDictVariable) -> bool:
    return any(cls.__module__ == "transformers.utils.generic" for cls in output.user_cls.__mro__)
