"""Custom operators, whose Python kernels eager gives the very object, with its class and its attributes."""

from __future__ import annotations

import inspect
import sys
import types

import torch
from torch._ops import OpOverload, OpOverloadPacket

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.introspection import code_objects
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.trackers import Translator, dict_items
from dynamo_subclass_fix.tracing.classes import is_inert_parameter, own_names
from dynamo_subclass_fix.tracing.dispatch.inlining import names_used
from dynamo_subclass_fix.tracing.python import storage
from dynamo_subclass_fix.tracing.python.objects import is_changed
from dynamo_subclass_fix.tracing.state import state_of
from dynamo_subclass_fix.tracing.trackers import Instance, is_input

_ASKS_FOR_THE_CLASS = frozenset(("type",))
_ASKS_FOR_ANYTHING = frozenset(("__class__", "__dict__", "vars", "dir", *_ASKS_FOR_THE_CLASS))


def note_operands(tx: Translator, operator: OpOverload | OpOverloadPacket, instances: list[Instance]) -> None:
    """An input reaches the kernel as itself or in its likeness. What the traced code did to an object does not."""
    name = operator._qualified_op_name if isinstance(operator, OpOverloadPacket) else operator.name()
    if name.startswith(("aten::", "prims::")):
        return
    names = _names_in_kernels(name)
    for instance in instances:
        cls, written = instance.class_type, {*instance.entries, *instance.fields}
        if instance.namespace is not None and (instance.real is None or is_changed(tx, instance.namespace)):
            written.update(key.as_python_constant() for key, _ in dict_items(instance.namespace))
        if is_input(instance) and not written and id(instance.real) not in state_of(tx.output).reassigned:
            state_of(tx.output).given_to_operators.add(id(instance.real))
            is_noticed = not is_inert_parameter(cls) and not _ASKS_FOR_THE_CLASS.isdisjoint(names or ())
        elif names is None:
            is_noticed = bool(written) and not _is_written_in_cpp(name)
        else:
            held = () if instance.real is None else storage.real_entries(instance.real)
            bases = (base.__name__ for base in cls.__mro__ if base not in torch.Tensor.__mro__)
            is_noticed = not names.isdisjoint((*written, *held, *own_names(cls), *bases, *_ASKS_FOR_ANYTHING))
        if is_noticed:
            break_graph(Cause.OPERATOR_SEES_OBJECT, f"`{name}` would be given only the values of a {cls.__name__}")


def _names_in_kernels(name: str) -> set[str] | None:
    """None unless it was made by `torch.library.custom_op`, as torch shows no other operator's kernels."""
    definition = sys.modules["torch._library.custom_ops"].OPDEFS.get(name.partition(".")[0])
    if definition is None:
        return None
    functions = [definition._init_fn, definition._setup_context_fn, definition._backward_fn]
    functions += [
        cell.cell_contents for kernel in definition._backend_fns.values() for cell in kernel.__closure__ or ()
    ]
    kernels = [kernel for kernel in map(inspect.unwrap, functions) if isinstance(kernel, types.FunctionType)]
    constants = (text for kernel in kernels for code in code_objects(kernel.__code__) for text in code.co_consts)
    return {text for text in constants if isinstance(text, str)}.union(*map(names_used, kernels))


def _is_written_in_cpp(name: str) -> bool:
    registrations = [line for line in torch._C._dispatch_dump(name).splitlines() if "registered at" in line]
    return all(any(suffix in line for suffix in (".cpp:", ".cc:", ".cu:", ".h:")) for line in registrations)
