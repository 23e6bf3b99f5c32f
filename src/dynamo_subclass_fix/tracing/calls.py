"""Sends each call that involves our trackers to the code that models it."""

from __future__ import annotations

import copy
import functools
import inspect
import operator
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import variables
from torch._dynamo.exc import Unsupported
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.functions import SkipFunctionVariable

from dynamo_subclass_fix.compat.trackers import (
    Translator,
    break_graph,
    const,
    is_a,
    is_unrealised,
    known_value,
    new_tuple,
    pinned,
    unbroken,
    unrealised_value,
    unwrapped,
)
from dynamo_subclass_fix.tracing import attributes, construction, copying, torch_function
from dynamo_subclass_fix.tracing.builtin_calls import call_builtin_on
from dynamo_subclass_fix.tracing.class_lookup import is_overridden
from dynamo_subclass_fix.tracing.classes import (
    DEFAULT_DISPATCH,
    MISSING,
    NO_DISPATCH,
    QUESTIONS_ABOUT_FUNCTIONS,
    find_in_mro,
    is_traced_class,
)
from dynamo_subclass_fix.tracing.inlining import call_torchs_helper, inline
from dynamo_subclass_fix.tracing.plain import Operation
from dynamo_subclass_fix.tracing.state import existing_state
from dynamo_subclass_fix.tracing.storage import note_gradient_use
from dynamo_subclass_fix.tracing.torch_calls import call_torch, is_tensors_own
from dynamo_subclass_fix.tracing.trackers import (
    Arguments,
    Class,
    Instance,
    Keywords,
    fake_of,
    instances_in,
    is_tensor,
    look_at,
)


def _object_getattribute(tx: Translator, instance: Instance, name: VariableTracker) -> VariableTracker:
    key = name.as_python_constant()
    return attributes.object_getattribute(tx, instance, key) or attributes.raise_missing(tx, instance, key)


def _object_setattr(tx: Translator, instance: Instance, name: VariableTracker, value: Any = None) -> VariableTracker:
    attributes.object_setattr(tx, instance, name.as_python_constant(), value)
    return const(None)


def _parameter_new(
    tx: Translator,
    cls: VariableTracker,
    data: VariableTracker | None = None,
    requires_grad: VariableTracker | None = None,
) -> VariableTracker:
    if data is None or data.python_type() is type(None):
        data = pinned(tx, torch.empty).call_function(tx, [const(0)], {})
    arguments = [cls, data, requires_grad or const(True)]
    if data.python_type() in (Tensor, torch.nn.Parameter):
        return construction.make_subclass(tx, *arguments)
    return inline(tx, torch.nn.Parameter.__new__, arguments, {})


def _answer_now(question: Callable[[Any], Any], tx: Translator, function: VariableTracker) -> VariableTracker:
    value = known_value(function.realize())
    if value is None:
        break_graph(f"`{question.__name__}` is asked about a function made in compiled code", "Ask it outside")
    return const(question(value))


def _parse_to(args: Arguments, kwargs: Keywords) -> VariableTracker:
    """Overrides of `to` ask torch what their arguments mean."""

    def value(tracker: VariableTracker) -> object:
        return fake_of(tracker) if is_tensor(tracker) else known_value(tracker.realize(), MISSING)

    try:
        parsed = torch._C._nn._parse_to(*map(value, args), **{name: value(arg) for name, arg in kwargs.items()})
    except (TypeError, RuntimeError) as error:
        break_graph(f"torch refuses these arguments of `to`: {str(error).splitlines()[0]}", "Check the call in eager")
    return new_tuple(map(const, parsed))


def _by_id(*pairs: tuple[object, Callable[..., VariableTracker]]) -> dict[int, Callable[..., VariableTracker]]:
    return {id(function): model for function, model in pairs}


#: Modelled where the first argument is an instance.
_OBJECT_METHODS = _by_id(
    (object.__getattribute__, _object_getattribute),
    (object.__setattr__, _object_setattr),
    (object.__delattr__, _object_setattr),
    (Tensor.__init__, lambda tx, instance: const(None)),
    (object.__init__, lambda tx, instance: const(None)),
)
#: Modelled where an instance, or its class, is among the arguments.
_INTRINSICS = _by_id(
    (Tensor.as_subclass, construction.as_subclass),
    (Tensor._make_subclass, construction.make_subclass),
    (Tensor.__new__, construction.tensor_new),
    (torch.nn.Parameter.__new__, _parameter_new),
    (DEFAULT_DISPATCH.__func__, torch_function.default_torch_function),
    (NO_DISPATCH, torch_function.call_without_dispatch),
    (torch.overrides.has_torch_function, torch_function.has_torch_function),
    (torch.overrides.has_torch_function_unary, torch_function.has_torch_function),
    (torch.overrides.has_torch_function_variadic, torch_function.has_torch_function),
    (torch.overrides.handle_torch_function, torch_function.handle_torch_function),
    *((question, functools.partial(_answer_now, question)) for question in QUESTIONS_ABOUT_FUNCTIONS),
)
#: Modelled anywhere in a program that has a subclass.
_COPIERS = _by_id((copy.copy, copying.shallow_copy), (copy.deepcopy, copying.deep_copy))


def intercept(
    original: Callable[..., VariableTracker], callee: VariableTracker, tx: Translator, args: Arguments, kwargs: Keywords
) -> VariableTracker:
    """Stands in front of `call_function` of every tracker for a callable that Dynamo does not inline."""
    if tx.output.export:
        return original(callee, tx, args, kwargs)
    if not (args or kwargs):
        return torch_function.disable_all_dispatch(tx, callee) or original(callee, tx, args, kwargs)
    # Looking at the first instance of a program is what brings the state into being.
    seen = [arg.realize() if is_class(arg) else look_at(arg) for arg in args]
    if is_a(callee, variables.TorchInGraphFunctionVariable):
        instances_in(seen, kwargs)
    elif vars(callee).get("fn") is operator.getitem:
        instances_in(seen[1:])
    if existing_state(tx.output) is not None:
        result = _route(tx, callee, seen, kwargs, functools.partial(original, callee))
        if result is not None:
            return result
    return original(callee, tx, args, kwargs)


@unbroken
def _route(
    tx: Translator, callee: VariableTracker, args: Arguments, kwargs: Keywords, stock: Operation
) -> VariableTracker | None:
    if not all(is_a(arg, VariableTracker) for arg in args):
        return None
    function = known_value(callee)
    if isinstance(function, type) and issubclass(function, Tensor):
        return _construct_any(tx, function, args, kwargs)
    if function is torch._C._nn._parse_to:
        return _parse_to(args, kwargs)
    if result := _call_modelled(tx, function, args, kwargs):
        return result
    if isinstance(function, (type, types.BuiltinFunctionType)) and function.__module__ in (
        "builtins",
        "_operator",
        "math",
    ):
        result = call_builtin_on(tx, function, args) if args and not kwargs else None
        if result is not None:
            return result
    if (is_a(callee, variables.TorchInGraphFunctionVariable) or is_tensors_own(function)) and instances_in(
        args, kwargs
    ):
        return call_torch(tx, function, args, kwargs, stock)
    return call_torchs_helper(tx, function, args, kwargs) if is_a(callee, SkipFunctionVariable) else None


def _call_modelled(
    tx: Translator, function: Any, args: Arguments, kwargs: Keywords, always: bool = False
) -> VariableTracker | None:
    key = id(function)
    if key in _OBJECT_METHODS and args and is_a(args[0], Instance):
        model = _OBJECT_METHODS[key]
    elif key in _INTRINSICS and (always or instances_in(args, kwargs) or any(map(is_class, (*args, *kwargs.values())))):
        model = _INTRINSICS[key]
    elif key in _COPIERS and len(args) == 1:
        model = _COPIERS[key]
    else:
        return None
    try:
        inspect.signature(model).bind(tx, *args, **kwargs)
    except TypeError as error:
        break_graph(
            f"`{function.__name__}` is called with unusual arguments: {error}", "Call it outside the compiled code"
        )
    try:
        return model(tx, *args, **kwargs)
    except Unsupported as refusal:
        if not (always and key in _COPIERS) or instances_in(args, kwargs):
            raise
        refusal.remove_from_stats()
        return None  # Newer releases inline the `copy` module, and so copy more kinds than we do.


def is_class(tracker: VariableTracker) -> bool:
    if not is_unrealised(tracker):
        return is_a(unwrapped(tracker), variables.UserDefinedClassVariable) and is_traced_class(tracker.value)
    value: Any = unrealised_value(tracker)
    return issubclass(type(value), type) and is_traced_class(value)


@unbroken
def call_native(tx: Translator, function: Any, args: Arguments, kwargs: Keywords) -> VariableTracker:
    """Call a function that we handed to the program ourselves, with or without an instance among the arguments."""
    args = [look_at(arg) for arg in args]
    result = _call_modelled(tx, function, args, kwargs, always=True)
    if result is not None:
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
            return _call_modelled(tx, cls.__new__, [pinned(tx, cls), *args], kwargs)
    return None


def construct(tx: Translator, cls: type, args: Arguments, kwargs: Keywords) -> VariableTracker:
    if find_in_mro(type(cls), "__call__") is not vars(type)["__call__"]:
        break_graph(f"the metaclass of {cls.__name__} defines __call__", "Use `as_subclass`, or construct it outside")
    new: Any = attributes.find_class_attribute(tx, cls, "__new__")
    made = look_at(new.call_function(tx, [Class.of(tx, cls), *args], kwargs))
    if is_a(made, Instance) and issubclass(made.class_type, cls) and is_overridden(tx, made.class_type, "__init__"):
        attributes.call_special(tx, made, "__init__", args, kwargs)
    return made


def call_plain_method(
    original: Callable[..., VariableTracker],
    tensor: VariableTracker,
    tx: Translator,
    name: str,
    args: Arguments,
    kwargs: Keywords,
) -> VariableTracker:
    """`plain.matmul(instance)` and `plain.as_subclass(cls)`."""
    if (
        name == "as_subclass"
        and len(args) + len(kwargs) == 1
        and _is_ours_to_convert(tx, tensor, *args, *kwargs.values())
    ):
        return construction.as_subclass(tx, tensor, *args, *kwargs.values())
    if instances_in(args, kwargs) and is_tensors_own(method := find_in_mro(tensor.python_type(), name)):
        return call_native(tx, method, [tensor, *args], kwargs)
    if name == "backward" and existing_state(tx.output) is not None:
        note_gradient_use(tx, name)
    return original(tensor, tx, name, args, kwargs)


def _is_ours_to_convert(tx: Translator, tensor: VariableTracker, cls: VariableTracker) -> bool:
    # Code that unwraps whatever it is given also unwraps plain tensors, at which older releases crash.
    is_unwrapping = known_value(cls.realize()) is Tensor and tensor.python_type() in (Tensor, torch.nn.Parameter)
    return not tx.output.export and (is_unwrapping or is_class(cls))
