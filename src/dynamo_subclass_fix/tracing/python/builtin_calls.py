"""Python's built-in functions and operators, applied to our trackers."""

from __future__ import annotations

import functools
import math
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.variables import VariableTracker

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.guards import guard_type
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.trackers import (
    GETATTR_HOOK,
    NEXT_TAKES_A_DEFAULT,
    Arguments,
    Original,
    Translator,
    call_builtin,
    call_pinned,
    const,
    is_a,
    is_unrealised,
    known_value,
    sequence_items,
)
from dynamo_subclass_fix.tracing.backward.overrides import current_backward, note_class_use
from dynamo_subclass_fix.tracing.classes import DEFAULT_DISPATCH, MISSING, find_in_mro
from dynamo_subclass_fix.tracing.dispatch.plain import run_builtin
from dynamo_subclass_fix.tracing.dispatch.torch_calls import is_tensors_own
from dynamo_subclass_fix.tracing.inherited.iteration import next_or_default
from dynamo_subclass_fix.tracing.python import attributes
from dynamo_subclass_fix.tracing.python.class_lookup import find_member, is_overridden
from dynamo_subclass_fix.tracing.python.construction import change_class
from dynamo_subclass_fix.tracing.python.operators import BINARY_OPERATORS, apply_operator
from dynamo_subclass_fix.tracing.trackers import (
    BoundMethod,
    Class,
    Instance,
    NativeFunction,
    instances_in,
    is_tensor,
    look_at,
    works_on_an_instance,
)

_SPECIAL_METHODS: dict[object, str] = {
    function: f"__{function.__name__}__"
    for function in (
        *(abs, complex, delattr, float, int, iter, len, next, pow, reversed, round, setattr),
        *(math.ceil, math.floor, math.trunc, operator.abs, operator.neg, operator.pos, operator.invert),
        *(operator.index, operator.getitem, operator.setitem, operator.delitem, operator.contains),
    )
}
# Stock Dynamo has its own ways with these, which are right unless the class defines the method.
_UNLESS_INHERITED: dict[object, str] = {f: f"__{f.__name__}__" for f in (bool, hash, repr, str, format, dir)}
_UNLESS_INHERITED[operator.truth] = "__bool__"
_IDENTITY_TESTS = (operator.is_, operator.is_not)
_KNOWN_INSTANCE_CHECKS = ("abc", "typing", "torch.nn.parameter")
_MARKS = {"Parameter": "_is_param", "Buffer": "_is_buffer"}


def call_builtin_on(tx: Translator, function: Any, args: Arguments) -> VariableTracker | None:
    """None leaves the call to stock Dynamo. Lazy arguments that are not ours are still unrealised."""
    first = args[0]
    if any(is_a(arg, Instance) for arg in args):
        if function in _IDENTITY_TESTS:
            for other in filter(is_unrealised, args):
                guard_type(other.source)  # It is no instance now, and must not be one later.
            return const(function(*args))
        if function in BINARY_OPERATORS and len(args) == 2:
            return apply_operator(tx, function, first.realize(), args[1].realize())
        if is_a(first, Instance):
            return _on_instance(tx, function, first, args[1:])
        if function is setattr and args[1].as_python_constant() == "data" and is_tensor(first):
            return run_builtin(tx, setattr, *args)
    if function in (operator.getitem, operator.setitem) and instances_in(args[1:]) and is_tensor(first):
        return first.call_method(tx, _SPECIAL_METHODS[function], args[1:], {})
    if function is math.prod and len(args) == 1 and instances_in(args):
        return call_pinned(tx, _product, *args)
    needs_default = function is next and len(args) == 2 and not NEXT_TAKES_A_DEFAULT
    if needs_default and works_on_an_instance(tx) and sequence_items(first.realize()) is None:
        return call_pinned(tx, next_or_default, *args)
    if is_a(first, Class):
        return _on_class(tx, function, first.value, args[1:])
    is_class_assignment = function is setattr and is_a(args[2], Class) and args[1].as_python_constant() == "__class__"
    if is_class_assignment and isinstance(first, variables.TensorVariable):
        change_class(tx, first.realize(), args[2].as_python_constant())
        return const(None)
    if any(is_a(arg, (NativeFunction, BoundMethod)) for arg in args) or _is_accessor_test(function, args):
        return _on_function(tx, function, args)
    return None


def _product(factors: Iterable[int]) -> int:
    result = 1
    for factor in factors:
        result = result * factor
    return result


def _on_instance(tx: Translator, function: object, instance: Instance, rest: Arguments) -> VariableTracker | None:
    cls = instance.class_type
    if function is getattr and len(rest) == 1:
        return attributes.get_attribute(tx, instance, rest[0].as_python_constant())
    if function in (getattr, hasattr):
        found = attributes.find_attribute(tx, instance, rest[0].as_python_constant())
        return const(found is not None) if function is hasattr else found or rest[1]
    if function in (list, tuple) and not rest:
        results = {name: attributes.call_special(tx, instance, name, []) for name in _calls_made_by(function)}
        return call_builtin(tx, function, results["__iter__"])
    if function in (type, isinstance) and _asks_for_the_class(tx, cls, rest):
        note_class_use(tx, instance)
    if function is type:
        return Class.of(tx, cls)
    if function is vars:
        return attributes.get_attribute(tx, instance, "__dict__")
    if function is callable:
        return const(find_member(tx, cls, "__call__") is not None)
    if function is isinstance:
        return _is_instance(tx, instance, rest[0].as_python_constant())
    if function is operator.not_ and is_overridden(tx, cls, "__bool__"):
        return call_builtin(tx, function, call_builtin(tx, bool, instance))
    if function is str and not is_overridden(tx, cls, "__str__"):
        function = repr
    if function in _UNLESS_INHERITED and is_overridden(tx, cls, _UNLESS_INHERITED[function]):
        rest = rest or [const("")] if function is format else rest
        return attributes.call_special(tx, instance, _UNLESS_INHERITED[function], rest)
    if function in _SPECIAL_METHODS and find_member(tx, cls, _SPECIAL_METHODS[function]) is not None:
        return attributes.call_special(tx, instance, _SPECIAL_METHODS[function], rest)
    return None


@functools.cache
def _calls_made_by(container: Callable[..., object]) -> list[str]:
    """`list(x)` also asks for `len(x)`, which overrides see. When and how often is up to the interpreter."""
    calls = []

    class Witness:
        def __iter__(self) -> Iterator[None]:
            calls.append("__iter__")
            return iter(())

        def __len__(self) -> int:
            calls.append("__len__")
            return 0

    container(Witness())
    return calls


def _asks_for_the_class(tx: Translator, cls: type, rest: Arguments) -> bool:
    """Whether the answer of `type` or `isinstance` may make a difference between an instance and a plain tensor."""
    if not rest:
        return "pytree" not in str(tx.f_globals.get("__name__"))
    kinds = kind if isinstance(kind := rest[0].as_python_constant(), tuple) else (kind,)
    return not all(each is torch.Tensor or (type(each) is type and each not in cls.__mro__) for each in kinds)


def _is_instance(tx: Translator, instance: Instance, kinds: Any) -> VariableTracker | None:
    """`nn.Parameter(x)` and `nn.Buffer(x)` keep the class of x and mark it. Stock does the rest."""
    alternatives = _alternatives(kinds)
    for kind in alternatives:
        check = find_in_mro(type(kind), "__instancecheck__")
        if isinstance(check, types.FunctionType) and check.__module__ not in _KNOWN_INSTANCE_CHECKS:
            break_graph(Cause.METACLASS, f"the metaclass of {kind.__name__} defines __instancecheck__")
    for marked, name in _MARKS.items():
        if getattr(torch.nn, marked, MISSING) in alternatives and not issubclass(instance.class_type, kinds):
            mark = attributes.find_attribute(tx, instance, name)
            if mark is not None and mark.as_python_constant():
                return const(True)
    return None


def _alternatives(kinds: Any) -> list[type]:
    """The classes in the second argument of `isinstance`, where tuples and unions may nest."""
    parts = kinds if isinstance(kinds, tuple) else getattr(kinds, "__args__", None)
    return [kinds] if parts is None else [kind for part in parts for kind in _alternatives(part)]


def refuse_ordering(
    original: Original, callee: variables.BuiltinVariable, tx: Translator, a: VariableTracker, b: VariableTracker
) -> object:
    """Stock turns each step of `max()` into `torch.maximum`, where eager compares and returns one of the two."""
    operands = [look_at(a), look_at(b)]
    for instance in (operand for operand in operands if is_a(operand, Instance)):
        kinds = {operand.python_type() for operand in operands if is_tensor(operand)}
        if len(kinds) > 1 or not _is_only_a_value(tx, instance):
            break_graph(Cause.MIN_OR_MAX, f"{callee.fn.__name__}() branches on a {instance.class_type.__name__}")
    return original(callee, tx, a, b)


def _is_only_a_value(tx: Translator, instance: Instance) -> bool:
    """Whether it compares as a tensor does, and an operation's result of the same value could take its place."""
    cls, has_state = instance.class_type, instance.entries or instance.fields or instance.namespace is not None
    return (
        instance.real is None
        and not has_state
        and find_in_mro(cls, "__torch_function__") is DEFAULT_DISPATCH
        and not any(is_overridden(tx, cls, name) for name in ("__lt__", "__gt__", "__bool__"))
    )


def _on_class(tx: Translator, function: object, cls: type, rest: Arguments) -> VariableTracker | None:
    if function in (setattr, delattr):
        attributes.set_class_attribute(tx, cls, rest[0].as_python_constant(), rest[1] if function is setattr else None)
        return const(None)
    if function in (getattr, hasattr):
        name = rest[0].as_python_constant()
        is_backward = current_backward(tx.output) is not None  # What it reads is checked when that pass runs.
        found = Class.of(tx, cls).read(tx, name) if is_backward else attributes.find_class_attribute(tx, cls, name)
        if found is not None or all(find_in_mro(type(cls), n) is MISSING for n in (name, "__getattr__")):
            if function is hasattr:
                return const(found is not None)
            return found or (rest[1] if len(rest) == 2 else None)
    return None


def _is_accessor_test(function: object, args: Arguments) -> bool:
    return function in (operator.eq, operator.ne) and any(
        is_a(arg, (variables.GetAttrVariable, variables.MethodWrapperVariable)) and is_tensors_own(known_value(arg))
        for arg in args
    )


def _on_function(tx: Translator, function: Any, args: Arguments) -> VariableTracker | None:
    """Overrides tell functions apart in every way; Dynamo's trackers for torch's callables compare in few."""
    first = args[0]
    if function is callable:
        return const(True)
    if function in (*_IDENTITY_TESTS, operator.eq, operator.ne):
        values = [known_value(arg.realize(), MISSING) for arg in args]
        if all(value is not MISSING for value in values):
            return const(function(*values))
        if any(value is not MISSING and not isinstance(value, types.MethodType) for value in values) and any(
            is_a(arg, BoundMethod) for arg in args
        ):
            return const(function in (operator.is_not, operator.ne))
    if is_a(first, NativeFunction) and function in (getattr, hasattr):
        exists = hasattr(first.value, args[1].as_python_constant())
        if function is hasattr:
            return const(exists)
        return getattr(first, GETATTR_HOOK)(tx, args[1].as_python_constant()) if exists or len(args) == 2 else args[2]
    if is_a(first, NativeFunction) and function in (str, repr):
        return const(function(first.value))
    return None
