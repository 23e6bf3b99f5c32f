"""Functions of torch's and Python's that we model, because Dynamo cannot inline them or gets them wrong."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.variables import VariableTracker

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import site_of, trace_or_restart
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.trackers import (
    Arguments,
    Keywords,
    Translator,
    const,
    is_a,
    known_value,
    new_tuple,
    pinned,
    sequence_items,
)
from dynamo_subclass_fix.tracing.classes import DEFAULT_DISPATCH, MISSING, NO_DISPATCH, QUESTIONS_ABOUT_FUNCTIONS
from dynamo_subclass_fix.tracing.dispatch import torch_function
from dynamo_subclass_fix.tracing.dispatch.inlining import inline
from dynamo_subclass_fix.tracing.dispatch.probe import OverrideCall
from dynamo_subclass_fix.tracing.python import attributes, construction, copying
from dynamo_subclass_fix.tracing.state import is_under_an_instance
from dynamo_subclass_fix.tracing.trackers import (
    Instance,
    fake_of,
    instances_in,
    is_class,
    is_tensor,
    look_at,
    without_sequences,
    works_on_an_instance,
)

Model = Callable[..., VariableTracker]


def _object_getattribute(tx: Translator, instance: Instance, name: VariableTracker, /) -> VariableTracker:
    key = name.as_python_constant()
    return attributes.object_getattribute(tx, instance, key) or attributes.raise_missing(tx, instance, key)


def _object_setattr(
    tx: Translator, instance: Instance, name: VariableTracker, value: VariableTracker | None, /
) -> VariableTracker:
    attributes.object_setattr(tx, instance, name.as_python_constant(), value)
    return const(None)


def _object_delattr(tx: Translator, instance: Instance, name: VariableTracker, /) -> VariableTracker:
    return _object_setattr(tx, instance, name, None)


def _any_argument_overrides(tx: Translator, *arguments: VariableTracker) -> VariableTracker:
    """Unlike an operation, these questions do not look inside a list among the arguments."""
    return torch_function.has_torch_function(tx, *without_sequences(arguments))


def _any_item_overrides(tx: Translator, arguments: VariableTracker, /) -> VariableTracker:
    items = sequence_items(look_at(arguments, containers=True))
    return _any_argument_overrides(tx, *([arguments] if items is None else items))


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


def _answer_now(question: Callable[..., object], tx: Translator, function: VariableTracker) -> VariableTracker:
    value = known_value(function.realize())
    if value is None:
        break_graph(
            Cause.NEEDED_WHILE_COMPILING, f"`{question.__name__}` is asked about a function made in compiled code"
        )
    return const(question(value))


def _parse_to(tx: Translator, args: Arguments, kwargs: Keywords) -> VariableTracker:
    """Overrides of `to` ask torch what their arguments mean."""

    def value(tracker: VariableTracker) -> Any:
        return fake_of(tracker) if is_tensor(tracker) else known_value(tracker.realize(), MISSING)

    try:
        parsed = torch._C._nn._parse_to(*map(value, args), **{name: value(arg) for name, arg in kwargs.items()})
    except (TypeError, RuntimeError) as error:
        break_graph(Cause.FAILS_IN_EAGER, f"torch refuses these arguments of `to`: {str(error).splitlines()[0]}")
    arguments = (*args, *kwargs.values())
    if torch_function.has_torch_function(tx, *arguments).as_python_constant():
        claimants = torch_function.claimants_among(tx, arguments)
        call = OverrideCall(torch._C._nn._parse_to, list(claimants), args, kwargs or None)
        if result := torch_function.dispatch(tx, call, claimants):
            return result
    return new_tuple(map(const, parsed))


def _by_id(*pairs: tuple[object, Model]) -> dict[int, Model]:
    return {id(function): model for function, model in pairs}


#: Modelled where the first argument is an instance.
_OBJECT_METHODS = _by_id(
    (object.__getattribute__, _object_getattribute),
    (object.__setattr__, _object_setattr),
    (object.__delattr__, _object_delattr),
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
    (torch.overrides.has_torch_function, _any_item_overrides),
    (torch.overrides.has_torch_function_unary, _any_argument_overrides),
    (torch.overrides.has_torch_function_variadic, _any_argument_overrides),
    (torch.overrides.handle_torch_function, torch_function.handle_torch_function),
    *((question, functools.partial(_answer_now, question)) for question in QUESTIONS_ABOUT_FUNCTIONS),
)
#: Modelled for an instance and its attributes, and in code that works on one.
_COPIERS = _by_id((copy.copy, copying.shallow_copy), (copy.deepcopy, copying.deep_copy))


def call_modelled(
    tx: Translator, function: Any, args: Arguments, kwargs: Keywords, always: bool = False
) -> VariableTracker | None:
    if function is torch._C._nn._parse_to and (instances_in(args, kwargs) or works_on_an_instance(tx)):
        return _parse_to(tx, args, kwargs)
    key = id(function)
    if key in _OBJECT_METHODS and args and is_a(args[0], Instance):
        model = _OBJECT_METHODS[key]
    elif key in _INTRINSICS and (always or instances_in(args, kwargs) or any(map(is_class, (*args, *kwargs.values())))):
        model = _INTRINSICS[key]
    elif key in _COPIERS and len(args) == 1 and not kwargs:
        return _copy(tx, _COPIERS[key], args[0])
    else:
        return None
    try:
        inspect.signature(model).bind(tx, *args, **kwargs)
    except TypeError as error:
        break_graph(Cause.UNUSUAL_CALL, f"`{function.__name__}` is called with unusual arguments: {error}")
    return model(tx, *args, **kwargs)


def _copy(tx: Translator, model: Callable[..., VariableTracker], value: VariableTracker) -> VariableTracker | None:
    """None leaves it to Dynamo, whose newer releases inline the `copy` module and so copy more kinds than we do."""
    if instances_in([value]):
        return model(tx, value)
    if not (is_under_an_instance(tx.output, value.source) or works_on_an_instance(tx)):
        return None
    return trace_or_restart(tx, (model, site_of(tx)), lambda: model(tx, value))
