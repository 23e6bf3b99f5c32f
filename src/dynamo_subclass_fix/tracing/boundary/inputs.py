"""Instances and classes that enter the graph from outside."""

from __future__ import annotations

import copy
import random
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import Source, is_constant_source
from torch._dynamo.variables import TensorVariable, VariableTracker
from torch._dynamo.variables.builder import VariableBuilder
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.overrides import handle_torch_function

from dynamo_subclass_fix.torch_api import guards
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import Note
from dynamo_subclass_fix.torch_api.introspection import DYNAMO_MARKS
from dynamo_subclass_fix.torch_api.memory import start_counting_writes
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.sources import is_in_frame, unspecialised
from dynamo_subclass_fix.torch_api.tensors import has_lost_its_version, is_trained_inference_tensor, tensor_property
from dynamo_subclass_fix.torch_api.trackers import Original, Translator, build, is_a, is_pin, pin
from dynamo_subclass_fix.tracing.backward.lookups import note_lookup
from dynamo_subclass_fix.tracing.boundary.stand_ins import has_tangent, stand_in_for
from dynamo_subclass_fix.tracing.classes import (
    ATTRIBUTE_HOOKS,
    QUESTIONS_ABOUT_FUNCTIONS,
    is_tensor_accessor,
    is_traced_class,
    is_users_wrapper,
    is_view_of_an_instance,
    overridden_names,
)
from dynamo_subclass_fix.tracing.python.class_lookup import find_member
from dynamo_subclass_fix.tracing.python.storage import real_entries
from dynamo_subclass_fix.tracing.state import existing_state, state_of
from dynamo_subclass_fix.tracing.trackers import (
    Class,
    Instance,
    NativeFunction,
    ScriptedFunction,
    fake_of,
    has_subclass,
)

_READ_BY_TENSOR_GUARD = ATTRIBUTE_HOOKS | {"dtype", "device", "requires_grad", "size", "stride", "shape", "dim", "ndim"}
_READ_BY_TENSOR_GUARD |= {"numel", "nbytes"}  # of a parameter, for Dynamo's statistics
_READ_BY_SHAPE_GUARDS = {"__getattribute__", "size", "stride", "storage_offset", "_base"}
# Some releases inline these, and then fail within them.
_BETTER_MODELLED = {id(f) for f in (handle_torch_function, copy.copy, copy.deepcopy, *QUESTIONS_ABOUT_FUNCTIONS)}
_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_SCRIPT_FUNCTION = getattr(torch._C, "ScriptFunction", None)
_STATIC_ADDRESS_MARK = "_dynamo_static_input_type"
_STATIC_MARKS: Note[dict[int, str]] = Note("static marks", dict)


def _is_exporting(tx: Translator) -> bool:
    """An exported program has no Python around its graph, where we keep classes and attributes."""
    return bool(tx.output.export) or getattr(torch.compiler, "_is_exporting_flag", False)


def wrap_value(original: Original, builder: VariableBuilder, value: Any) -> VariableTracker:
    kind, tx = type(value), builder.tx
    note_lookup(tx, builder.source, value)
    if is_traced_class(kind) and not _is_exporting(tx):
        if is_constant_source(builder.source):  # A result of `assume_constant_result`, which no guard can reach.
            builder.source = pin(tx, value)
        known = tx.output.input_source_to_var.get(builder.source)
        if known is not None and id(value) not in state_of(tx.output).inputs:
            return known  # Compiled autograd has made it an input already, of a backward pass that knows no classes.
        instance = _wrap_instance(tx, value, builder.source)
        builder.source = instance.source  # which the builder goes on to give to the tracker
        return instance
    if is_view_of_an_instance(value) and not _is_exporting(tx):
        state_of(tx.output).classes[type(tensor_property(value, "_base"))] = None
        with torch._C.DisableTorchFunctionSubclass():  # Torch examines the base of a view too.
            return _wrap_plain(original, builder, value)
    if kind in (torch.Tensor, torch.nn.Parameter) and existing_state(tx.output) is not None:
        return _wrap_plain(original, builder, value)
    if issubclass(kind, type) and is_traced_class(value) and not _is_exporting(tx):
        state_of(tx.output).classes[value] = None
        guards.guard_class_identity(builder.source)
        return Class(value, source=builder.source)
    if id(value) in _BETTER_MODELLED and has_subclass(tx) and not is_pin(builder.source):
        return NativeFunction(value, source=original(builder, value).source)
    if kind is _SCRIPT_FUNCTION and has_subclass(tx) and not _is_exporting(tx):
        return ScriptedFunction(original(builder, value), source=builder.source)
    if kind is random.Random and _is_in_a_wrappers_method(tx):
        break_graph(Cause.WRAPPER_EFFECT, "the method of a wrapper subclass draws Python's random numbers")
    if is_tensor_accessor(value):
        # Each access makes a new method-wrapper, so stock cannot tell `shape.__get__` from `dtype.__get__`.
        guards.guard_with(builder.source, lambda other: other == value, lambda place: f"{place} == {value}")
    elif kind in _DESCRIPTORS and is_in_frame(builder.source) and (_is_in_an_override(tx) or has_subclass(tx)):
        guards.guard_identity(builder.source)  # Some releases would use the graph of `detach` for any other method.
    return original(builder, value)


def _is_in_an_override(tx: Translator) -> bool:
    return tx.output.root_tx.f_code.co_name == "__torch_function__"


def _is_in_a_wrappers_method(tx: Translator) -> bool:
    """After a break within it, the method is compiled as a frame of its own."""
    state = existing_state(tx.output)
    return bool(state and state.in_wrapper_method) or is_users_wrapper(type(tx.output.local_scope.get("self")))


def _wrap_plain(original: Original, builder: VariableBuilder, value: torch.Tensor) -> VariableTracker:
    known = len(builder.tx.output.input_source_to_var)
    tracker = original(builder, value)
    if len(builder.tx.output.input_source_to_var) > known and is_a(tracker, TensorVariable):
        start_counting_writes(tracker.as_proxy().node)
    return tracker


def register_attribute(
    original: Original, output: OutputGraph, target: object, *names: object, **options: Any
) -> VariableTracker:
    """A specialised module would bake its weight into the graph, class and all."""
    if is_traced_class(type(target)) and not _is_exporting(output.current_tx):
        return build(output.current_tx, target, options["source"])
    if is_users_wrapper(type(target)) and not _is_exporting(output.current_tx) and "source" in options:
        source = unspecialised(options["source"])
        if source is not options["source"]:
            return build(output.current_tx, target, source)
    return original(output, target, *names, **options)


def mark_static(original: Callable[..., None], builder: VariableBuilder, value: torch.Tensor, guard: bool) -> None:
    """Dynamo leaves this mark on each weight of a module, where the program would find it among the attributes."""
    if not is_traced_class(type(value)):
        return original(builder, value, guard)
    mark = _STATIC_MARKS.of(builder.tx.output)[id(value)] = "guarded" if guard else "unguarded"
    state = existing_state(builder.tx.output)
    if state is not None and id(value) in state.inputs:
        state.inputs[id(value)].as_proxy().node.meta.setdefault("tensor_dict", {})[_STATIC_ADDRESS_MARK] = mark
    return None


def _wrap_instance(tx: Translator, real: torch.Tensor, source: Source) -> Instance:
    if torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python):  # Fake tensors need that key.
        happened = f"torch calls a {type(real).__name__}'s code with dispatch turned off"
        break_graph(Cause.DISPATCH_OFF, f"{happened}, as when it converts a list of them")
    state = state_of(tx.output)
    instance = state.inputs.get(id(real))
    if instance is None:
        instance = state.inputs[id(real)] = _new_input(tx, real, unspecialised(source))
    else:
        guards.guard_same_object(source, instance.source)
    state.input_sources.update((source, instance.source))
    if real not in tx.output.side_effects:  # Tracing a subgraph may forget what was first met inside it.
        tx.output.side_effects.track_object_existing(real, instance)
    return instance


def _new_input(tx: Translator, real: torch.Tensor, source: Source) -> Instance:
    cls, overridden = type(real), overridden_names(type(real))
    if (
        tensor_property(real, "layout") != torch.strided
        or tensor_property(real, "is_nested")
        or tensor_property(real, "is_quantized")
    ):
        break_graph(Cause.UNUSUAL_LAYOUT, f"a {cls.__name__} is sparse, nested or quantised by torch")
    if has_lost_its_version(real):
        break_graph(Cause.TENSOR_PROPERTY, f"a {cls.__name__} from inference mode has been given other data outside it")
    if torch.is_grad_enabled() and is_trained_inference_tensor(real):
        break_graph(Cause.TENSOR_PROPERTY, f"a {cls.__name__} from inference mode requires grad", "Pass a clone of it")
    is_static = bool(overridden & _READ_BY_SHAPE_GUARDS)
    with temporarily_clear_interpreter_stack():  # A weight may first be met inside `vmap` or `grad`.
        if has_tangent(real):
            break_graph(Cause.TANGENT, f"a {cls.__name__} has a forward-mode tangent")
        plain = stand_in_for(state_of(tx.output), real, as_view=not is_static)
    marks = {name: mark for name, mark in real_entries(real).items() if name.startswith(DYNAMO_MARKS)}
    address_mark = marks.pop(_STATIC_ADDRESS_MARK, None) or _STATIC_MARKS.of(tx.output).get(id(real))
    vars(plain).update({"_dynamo_static_indices": set(range(plain.dim()))} if is_static else marks)

    builder = VariableBuilder(tx, source)
    vars(builder)["install_guards"] = lambda *_: None  # They would describe the stand-in.
    tensor = builder.wrap_tensor(plain)
    node = tensor.as_proxy().node
    start_counting_writes(node)
    guards.guard_type(source)
    if overridden & _READ_BY_TENSOR_GUARD:
        guards.guard_tensor_without_python(source, real, fake_of(tensor))
    else:
        guards.guard_tensor(source)
    if node.op != "placeholder" and plain.requires_grad and torch.is_grad_enabled():
        break_graph(Cause.TRAINABLE_CONSTANT, f"a {cls.__name__} that requires grad becomes a constant")
    if node.op != "placeholder" or address_mark == "guarded":
        guards.guard_identity(source)
    if address_mark is not None:
        node.meta.setdefault("tensor_dict", {})[_STATIC_ADDRESS_MARK] = address_mark

    find_member(tx, cls, "__torch_function__")  # The graph is called in a way that depends on it.
    instance = Instance.over(tx, tensor, cls)
    instance.real, instance.source, instance.home = real, source, tx.output.root_tracer
    return instance
