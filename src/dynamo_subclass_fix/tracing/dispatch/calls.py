"""Sends each call that involves our trackers to the code that models it."""

from __future__ import annotations

import contextlib
import functools
import operator
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import variables
from torch._dynamo.variables import VariableTracker
from torch._dynamo.variables.functions import SkipFunctionVariable
from torch._ops import OpOverload, OpOverloadPacket

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.dispatch_state import traced_modes
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.sources import unspecialised
from dynamo_subclass_fix.torch_api.tensors import counting_the_write, times_written
from dynamo_subclass_fix.torch_api.trackers import (
    Arguments,
    Keywords,
    Original,
    Translator,
    const,
    is_a,
    known_value,
    pinned,
    unbroken,
    unwrapped,
)
from dynamo_subclass_fix.tracing.backward.activations import WATCHING_METHODS, note_create_graph, watch_gradient
from dynamo_subclass_fix.tracing.backward.reentrant import note_question_about_autograd
from dynamo_subclass_fix.tracing.classes import find_in_mro, holds_subclass, is_traced_class, is_users_wrapper
from dynamo_subclass_fix.tracing.dispatch import torch_function
from dynamo_subclass_fix.tracing.dispatch.custom_operators import note_plain_operands
from dynamo_subclass_fix.tracing.dispatch.data import is_own_data, note_plain_assignment
from dynamo_subclass_fix.tracing.dispatch.identity import note_attribute, same_objects
from dynamo_subclass_fix.tracing.dispatch.inlining import call_torchs_helper
from dynamo_subclass_fix.tracing.dispatch.models import call_modelled
from dynamo_subclass_fix.tracing.dispatch.plain import Operation
from dynamo_subclass_fix.tracing.dispatch.stale_facts import note_change, record_assigned_item
from dynamo_subclass_fix.tracing.dispatch.torch_calls import (
    call_torch,
    is_dropout,
    is_idle_dropout,
    is_tensors_own,
    with_known_flags,
)
from dynamo_subclass_fix.tracing.dispatch.writes import note_write
from dynamo_subclass_fix.tracing.python import attributes, construction
from dynamo_subclass_fix.tracing.python.builtin_calls import call_builtin_on
from dynamo_subclass_fix.tracing.python.class_lookup import is_overridden
from dynamo_subclass_fix.tracing.python.storage import note_gradient_use, refuse_write_to_shared_dict
from dynamo_subclass_fix.tracing.state import (
    follows_an_instance,
    has_met_a_subclass,
    is_ours,
    is_ours_by_the_end,
    state_of,
)
from dynamo_subclass_fix.tracing.trackers import Class, Instance, instances_in, is_class, is_tensor, look_at
from dynamo_subclass_fix.tracing.wrappers.attributes import is_wrapper_lazily

_BUILTIN_MODULES = ("builtins", "_operator", "math")


def intercept(
    original: Original, callee: VariableTracker, tx: Translator, args: Arguments, kwargs: Keywords
) -> VariableTracker:
    """Stands in front of `call_function` of every tracker for a callable that Dynamo does not inline."""
    if not (args or kwargs):  # One release makes a StopIteration this way, with something else in place of `tx`.
        if vars(callee).get("value") is torch.is_grad_enabled:
            note_question_about_autograd(tx)
        return torch_function.disable_all_dispatch(tx, callee) or original(callee, tx, args, kwargs)
    if tx.output.export:
        return original(callee, tx, args, kwargs)
    if "create_graph" in kwargs:
        note_create_graph(tx, kwargs["create_graph"])
    # Looking at the first instance of a program is what brings the state into being.
    seen = [_look_at_lazy(arg) if issubclass(type(arg), variables.LazyVariableTracker) else arg for arg in args]
    if is_a(callee, variables.TorchInGraphFunctionVariable):
        instances_in(seen, kwargs)
    elif vars(callee).get("fn") is operator.getitem:
        instances_in(seen[1:])
    elif vars(callee).get("fn", getattr(type(callee), "_fn", None)) is setattr:
        if _assigns_own_data(tx, seen):
            return const(None)
        _note_store(tx, seen)
        original = functools.partial(_store, original)
    if has_met_a_subclass(tx.output) or (follows_an_instance(tx.output) and state_of(tx.output)):
        kwargs = with_known_flags(tx, callee, kwargs)
        result = _route(tx, callee, seen, kwargs, functools.partial(original, callee))
        if result is not None:
            return result
    elif is_dropout(function := vars(callee).get("value")) and _is_idle_before_an_instance(tx, function, args, kwargs):
        return args[0]
    result = original(callee, tx, args, kwargs)
    if args and type(method := vars(callee).get("value")) is types.MethodDescriptorType:
        note_change(tx, unwrapped(args[0]), method.__name__)
    return same_objects(tx, args, kwargs, result)


def _look_at_lazy(tracker: VariableTracker) -> VariableTracker:
    return tracker.realize() if is_class(tracker) else look_at(tracker)


def _assigns_own_data(tx: Translator, args: Arguments) -> bool:
    if len(args) != 3 or not is_tensor(args[0]) or is_a(args[0], Instance) or known_value(args[1].realize()) != "data":
        return False
    is_idle = is_tensor(args[2]) and not is_a(args[2], Instance) and is_own_data(args[0].realize(), args[2].realize())
    return is_idle and is_ours_by_the_end(tx, _assigns_own_data)


def _store(
    original: Original, callee: VariableTracker, tx: Translator, args: Arguments, kwargs: Keywords
) -> VariableTracker:
    result = original(callee, tx, args, kwargs)
    if is_tensor(args[0]):
        note_change(tx, args[0].realize(), known_value(args[1].realize()))
    return result


def _note_store(tx: Translator, args: Arguments) -> None:
    """Dynamo goes on to set an attribute of a plain tensor, unless that would differ from eager."""
    if not is_tensor(args[0]) or is_a(args[0], Instance):
        return
    tensor, name = args[0].realize(), known_value(args[1].realize())
    if name == "data":
        if is_a(data := args[-1].realize(), variables.TensorVariable) and is_users_wrapper(data.python_type()):
            break_graph(Cause.CONVERSION, f"`data` of a plain tensor is set to a {data.python_type().__name__}")
        note_plain_assignment(tx, tensor, data)
    note_attribute(tx, tensor, name)
    refuse_write_to_shared_dict(tx, args[0])
    if name == "__dict__" and follows_an_instance(tx.output):
        break_graph(Cause.TENSOR_PROPERTY, "`__dict__` of a plain tensor is replaced")  # Dynamo would ignore it.


def _is_idle_before_an_instance(tx: Translator, function: object, args: Arguments, kwargs: Keywords) -> bool:
    """Dropout of an input, in a graph that meets its first subclass later. Any other graph is left as it is."""
    if not (args and args[0].source and is_ours_by_the_end(tx, _is_idle_before_an_instance)):
        return False
    return is_idle_dropout(function, args, kwargs) and _has_no_override(tx, args[0].realize())


@unbroken
def _route(
    tx: Translator, callee: VariableTracker, args: Arguments, kwargs: Keywords, stock: Operation
) -> VariableTracker | None:
    if not all(is_a(arg, VariableTracker) for arg in args):
        return None
    function = known_value(callee)
    if isinstance(function, type) and issubclass(function, Tensor):
        return _construct_any(tx, function, args, kwargs)
    if result := call_modelled(tx, function, args, kwargs):
        return result
    is_builtin = isinstance(function, (type, types.BuiltinFunctionType)) and function.__module__ in _BUILTIN_MODULES
    if is_builtin and args and not kwargs and (result := call_builtin_on(tx, function, args)) is not None:
        return result
    is_torchs = is_a(callee, variables.TorchInGraphFunctionVariable) or is_tensors_own(function)
    if isinstance(function, (OpOverload, OpOverloadPacket)) and follows_an_instance(tx.output):
        note_plain_operands(tx, function, [*args, *kwargs.values()])
    if is_torchs and instances_in(args, kwargs):
        return call_torch(tx, function, args, kwargs, stock)
    if is_torchs and is_idle_dropout(function, args, kwargs) and _has_no_override(tx, args[0]):
        return args[0]  # Torch alone would be right here, by breaking the graph at the subclass.
    return call_torchs_helper(tx, function, args, kwargs) if is_a(callee, SkipFunctionVariable) else None


def _has_no_override(tx: Translator, tensor: VariableTracker) -> bool:
    return tensor.python_type() in (Tensor, torch.nn.Parameter) and not traced_modes(tx)


@unbroken
def call_native(tx: Translator, function: object, args: Arguments, kwargs: Keywords) -> VariableTracker:
    """Call a function that we handed to the program ourselves, with or without an instance among the arguments."""
    args = [look_at(arg) for arg in args]
    if (result := call_modelled(tx, function, args, kwargs, always=True)) is not None:
        return result
    if is_tensors_own(function):
        return call_torch(tx, function, args, kwargs, stock=None)  # type: ignore[arg-type]
    return pinned(tx, function).call_function(tx, args, kwargs)


def _construct_any(tx: Translator, cls: type, args: Arguments, kwargs: Keywords) -> VariableTracker | None:
    if is_traced_class(cls):
        return construct(tx, cls, args, kwargs)
    if any(is_a(look_at(arg), Instance) for arg in (*args, *kwargs.values())):
        if cls is Tensor:
            return construction.tensor_new(tx, pinned(tx, cls), *args, **kwargs)
        if cls is torch.nn.Parameter:
            return call_modelled(tx, cls.__new__, [pinned(tx, cls), *args], kwargs)
    return None


def construct(tx: Translator, cls: type, args: Arguments, kwargs: Keywords) -> VariableTracker:
    if find_in_mro(type(cls), "__call__") is not vars(type)["__call__"]:
        break_graph(Cause.METACLASS, f"the metaclass of {cls.__name__} defines __call__")
    new: Any = attributes.find_class_attribute(tx, cls, "__new__")
    made = look_at(new.call_function(tx, [Class.of(tx, cls), *args], kwargs))
    if is_a(made, Instance) and issubclass(made.class_type, cls) and is_overridden(tx, made.class_type, "__init__"):
        attributes.call_special(tx, made, "__init__", args, kwargs)
    return made


def call_plain_method(
    original: Original, tensor: VariableTracker, tx: Translator, name: str, args: Arguments, kwargs: Keywords
) -> VariableTracker:
    """`plain.matmul(instance)` and `plain.as_subclass(cls)`."""
    given = [*args, *kwargs.values()]
    if name == "as_subclass" and len(given) == 1 and _is_ours_to_convert(tx, tensor, *given):
        return construction.as_subclass(tx, tensor, *given)
    if instances_in(args, kwargs) and is_tensors_own(method := find_in_mro(tensor.python_type(), name)):
        return call_native(tx, method, [tensor, *args], kwargs)
    if name in WATCHING_METHODS and is_ours(tx.output):
        return watch_gradient(tx, tensor, name, lambda: original(tensor, tx, name, args, kwargs))
    if name == "backward" and has_met_a_subclass(tx.output):
        note_gradient_use(tx, name)
    if name == "__setitem__":
        return _assign_item(tx, tensor, given[-1], lambda: original(tensor, tx, name, args, kwargs))
    result = original(tensor, tx, name, args, kwargs)
    note_change(tx, tensor, name)
    return same_objects(tx, [tensor], {}, result)


def _assign_item(
    tx: Translator, tensor: VariableTracker, value: VariableTracker, assign: Callable[[], VariableTracker]
) -> VariableTracker:
    note_write(tx, node := tensor.as_proxy().node)
    writes = times_written(node)
    with counting_the_write(node) if has_met_a_subclass(tx.output) else contextlib.nullcontext():
        result = assign()
        if times_written(node) == writes:
            record_assigned_item(tx, tensor, value)
    return result


def _is_ours_to_convert(tx: Translator, tensor: VariableTracker, cls: VariableTracker) -> bool:
    # Code that unwraps whatever it is given also unwraps plain tensors, at which older releases crash.
    is_unwrapping = known_value(cls.realize()) is Tensor and tensor.python_type() in (Tensor, torch.nn.Parameter)
    return not tx.output.export and (is_unwrapping or is_class(cls))


def call_module(
    original: Original, tracker: variables.NNModuleVariable, tx: Translator, args: Arguments, kwargs: Keywords
) -> VariableTracker:
    """Torch's own layers become one `call_module` node, inside which we would see no instance. Trace into them.

    Dynamo specialises on modules always on 2.4, and later with `inline_inbuilt_nn_modules=False`.
    """
    module = tx.output.get_submodule(tracker.module_key)
    is_torchs = type(module).__module__.startswith(("torch.nn.", "torch.ao."))
    is_one_node = is_torchs and not isinstance(module, torch.nn.Sequential)
    takes_wrapper = any(map(is_wrapper_lazily, args))
    if (
        tx.output.export
        or not is_one_node
        or not (instances_in(args, kwargs) or takes_wrapper or holds_subclass(module))
    ):
        return original(tracker, tx, args, kwargs)
    inlined = variables.UnspecializedNNModuleVariable(module, source=unspecialised(tracker.source))
    return inlined.call_function(tx, args, kwargs)
