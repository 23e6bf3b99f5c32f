"""Tensor's own methods and accessors, once no override stands in the way."""

from __future__ import annotations

import contextlib
import enum
import operator
from typing import Any

from torch._dynamo.source import Source
from torch._dynamo.variables import GetAttrVariable, SymNodeVariable, TensorVariable, VariableTracker

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.guards import guard_with
from dynamo_subclass_fix.torch_api.memory import is_in_an_input
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.tensors import has_history, tensor_property
from dynamo_subclass_fix.torch_api.trackers import (
    TRACES_NEW_LEAVES,
    Arguments,
    Keywords,
    Translator,
    call_builtin,
    const,
    is_a,
)
from dynamo_subclass_fix.tracing.backward.activations import is_rewritten_view
from dynamo_subclass_fix.tracing.boundary.arguments import measure
from dynamo_subclass_fix.tracing.classes import has_own_torch_function, overridden_names
from dynamo_subclass_fix.tracing.dispatch.data import (
    assign_data,
    data_holder,
    has_new_data,
    note_data_read,
    read_version,
)
from dynamo_subclass_fix.tracing.dispatch.plain import refuse_change_of_input, run_builtin, run_plain, working_on_plain
from dynamo_subclass_fix.tracing.python import storage
from dynamo_subclass_fix.tracing.python.operators import ARITHMETIC, COMPARISONS, IN_PLACE
from dynamo_subclass_fix.tracing.state import state_of
from dynamo_subclass_fix.tracing.trackers import Instance, fake_of, is_input

# Dynamo knows these as operators and built-ins better than as methods.
_FORWARD = {f"__{stem}__": function for function, stem in {**ARITHMETIC, **COMPARISONS}.items()}
_FORWARD |= {f"__i{stem}__": function for function, stem in IN_PLACE.items()}
_FORWARD |= {"__div__": operator.truediv, "__idiv__": operator.itruediv}
_REFLECTED = {f"__r{stem}__": function for function, stem in ARITHMETIC.items()} | {"__rdiv__": operator.truediv}
_BUILTINS = {"__len__": len, "__int__": int, "__float__": float, "__invert__": operator.invert}
_BUILTINS |= {"__getitem__": operator.getitem}

_NEED_THE_VALUES = (
    *("__array__", "__array_wrap__", "__bool__", "__complex__", "__deepcopy__", "__dir__", "__dlpack__"),
    *("__format__", "__index__", "__reduce_ex__", "__repr__", "__setstate__", "__delitem__"),
)
_CHANGE_THE_OBJECT = ["backward", "detach_", "share_memory_", "set_", "resize_", "resize_as_", "rename_"]
_HOOKS = ("register_hook", "register_post_accumulate_grad_hook")


def is_binary_operator(name: str | None) -> bool:
    return name in _FORWARD or name in _REFLECTED


def call_tensor_method(name: str, tx: Translator, args: Arguments, kwargs: Keywords) -> VariableTracker:
    if not args:
        break_graph(Cause.UNUSUAL_CALL, f"Tensor.{name} is given no tensor by position")
    receiver = args[0].realize()
    if not is_a(receiver, TensorVariable):
        break_graph(Cause.FAILS_IN_EAGER, f"Tensor.{name} is called on something else than a tensor")
    if is_binary_operator(name):
        operands = [*args[1:], *kwargs.values()]
        if len(operands) != 1:
            break_graph(Cause.FAILS_IN_EAGER, f"Tensor.{name} is given {len(operands)} operands")
        return _apply_operator(tx, name, receiver, operands[0].realize())
    if name in _BUILTINS:
        return run_builtin(tx, _BUILTINS[name], *args)
    if name in _NEED_THE_VALUES:
        break_graph(Cause.TENSOR_VALUES, f"{name} reads the values of a {receiver.python_type().__name__}")
    if name == "requires_grad_":
        return _set_requires_grad(tx, receiver, *args[1:], **kwargs)
    if is_input(receiver):
        if name in _CHANGE_THE_OBJECT:
            break_graph(Cause.INPUT_CHANGE, f"`{name}` is called on a {receiver.class_type.__name__} input")
        if name == "storage_offset" and isinstance(fake_of(receiver).storage_offset(), int):
            return _storage_offset(receiver)
        if name == "is_inference" and receiver.real is not None:  # The tensor guard may mask the keys that tell it.
            if id(receiver.real) in state_of(tx.output).reassigned:
                break_graph(Cause.TENSOR_PROPERTY, "`is_inference` is called after `data` has been assigned")
            answer = measure(receiver.real, name)
            guard_with(receiver.source, lambda real: measure(real, name) == answer, lambda at: f"{at}.{name}()")
            return const(answer)
    if is_a(receiver, Instance) and name == "retain_grad":
        break_graph(Cause.TENSOR_PROPERTY, f"`retain_grad` is called on a {receiver.class_type.__name__}")
    if is_a(receiver, Instance) and name in _HOOKS:
        return _register_hook(tx, receiver, name, args[1:], kwargs)
    if name == "backward":  # It reports each of its defaults as a keyword, and Dynamo takes `inputs=None` for `[]`.
        kwargs = {key: value for key, value in kwargs.items() if value.python_type() is not type(None)}
    return run_plain(tx, lambda tx, args, kwargs: args[0].call_method(tx, name, args[1:], kwargs), args, kwargs)


def _storage_offset(instance: Instance) -> VariableTracker:
    offset = fake_of(instance).storage_offset()
    guard_with(
        instance.source,
        lambda real: measure(real, "storage_offset") == offset,
        lambda place: f"{place}.storage_offset() == {offset}",
    )
    return const(offset)


def _guard_history(source: Source, expected: bool) -> None:
    guard_with(source, lambda real: has_history(real) == expected, lambda place: f"{place}.is_leaf == {not expected}")


def _apply_operator(tx: Translator, name: str, receiver: VariableTracker, other: VariableTracker) -> VariableTracker:
    if not is_a(other, (TensorVariable, SymNodeVariable)):
        number = other.as_python_constant() if other.is_python_constant() else None
        if not isinstance(number, (int, float, complex)):
            return const(NotImplemented)
        other = const(number.value if isinstance(number, enum.Enum) else number)
    if name in _FORWARD:
        return run_builtin(tx, _FORWARD[name], receiver, other)
    return run_builtin(tx, _REFLECTED[name], other, receiver)


def _set_requires_grad(
    tx: Translator, tensor: VariableTracker, requires_grad: VariableTracker | None = None
) -> VariableTracker:
    wanted = const(True) if requires_grad is None else requires_grad
    if fake_of(tensor).requires_grad != wanted.as_python_constant():
        if is_input(tensor):
            refuse_change_of_input(tensor, "`requires_grad`")
        if is_a(tensor, Instance) and not TRACES_NEW_LEAVES:
            break_graph(Cause.TENSOR_PROPERTY, f"`requires_grad` of a {tensor.class_type.__name__} changes")
        run_plain(tx, lambda tx, args, _: args[0].call_method(tx, "requires_grad_", [wanted], {}), [tensor], {})
    return tensor


def _register_hook(tx: Translator, instance: Instance, name: str, args: Arguments, kwargs: Keywords) -> VariableTracker:
    # Dynamo registers an input's hook after the graph, by calling the method on the real object.
    is_noticed = has_own_torch_function(instance.class_type) or name in overridden_names(instance.class_type)
    if is_noticed and instance.real is not None:
        break_graph(Cause.INPUT_CHANGE, f"`{name}` is called on a {instance.class_type.__name__} input")
    if instance.real is None and is_in_an_input(tx.output.root_tracer.graph, fake_of(instance)):
        # If it is returned, AOTAutograd makes it anew from the input, without the hook.
        break_graph(
            Cause.INPUT_CHANGE, f"`{name}` is called on a {instance.class_type.__name__} that is a view of an input"
        )
    if instance.real is None and is_rewritten_view(tx, instance):
        break_graph(Cause.TENSOR_PROPERTY, f"a {instance.class_type.__name__} is given a hook, and is then written to")
    plain = instance.plain()
    if instance.real is not None:
        plain.source = instance.source
    with working_on_plain(tx):
        handle = plain.call_method(tx, name, args, kwargs)
    instance.hold(tx, plain)  # On any other tensor the hook is a new node, which later uses must go through.
    return handle


def call_accessor(accessor: Any, tx: Translator, args: Arguments, _: Keywords) -> VariableTracker:
    """`Tensor.shape.__get__(x)`, `Tensor.data.__set__(x, y)` and the like."""
    name, tensor = accessor.__self__.__name__, args[0].realize()
    name = "grad" if name == "_grad" else name
    if accessor.__name__ == "__get__":
        return _read(tx, tensor, name)
    value = args[1] if accessor.__name__ == "__set__" else const(None)
    if not is_a(tensor, Instance):
        call_builtin(tx, setattr, tensor, const(name), value)
    elif name == "grad":
        if tensor.real is not None:
            storage.note_gradient_use(tx, "grad")
        storage.write_field(tx, tensor, name, value)
    elif name == "data" and isinstance(value, TensorVariable):
        assign_data(tx, tensor, value.realize())
    elif name == "requires_grad" and accessor.__name__ == "__set__":
        _set_requires_grad(tx, tensor, value)
    else:
        break_graph(Cause.TENSOR_PROPERTY, f"`{name}` of a {tensor.class_type.__name__} is set")
    return const(None)


def _read(tx: Translator, tensor: VariableTracker, name: str) -> VariableTracker:
    if is_a(tensor, Instance) and name == "grad":
        return storage.read_grad(tx, tensor)
    if name == "_version":
        return read_version(tx, tensor)
    if is_a(tensor, Instance) and tensor.real is not None and name in ("is_leaf", "grad_fn"):
        _guard_history(tensor.source, has_history(tensor.real))
        if has_new_data(tx, tensor) and tensor_property(tensor.real, "requires_grad") and not has_history(tensor.real):
            return const(True if name == "is_leaf" else None)
    if not (is_a(tensor, Instance) and name == "_base"):
        # A backward may not ask such things of its gradient, which is a guess while tracing. An input is no guess.
        is_lifted = (name == "data" or is_input(tensor)) and tx.strict_checks_fn is not None
        with tx.strict_translation_mode(lambda _: False) if is_lifted else contextlib.nullcontext():
            value = run_builtin(tx, getattr, data_holder(tx, tensor) if name == "data" else tensor, const(name))
        if name == "data" and is_a(value, TensorVariable):
            note_data_read(tx, tensor, value)
        if not is_a(value, GetAttrVariable):
            return value
    break_graph(Cause.TENSOR_PROPERTY, f"`{name}` of a {tensor.python_type().__name__} is read")
