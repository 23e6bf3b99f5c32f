"""Python's rules for choosing between the two operands of an operator."""

from __future__ import annotations

import operator
from collections.abc import Callable

from torch import Tensor
from torch._dynamo import variables
from torch._dynamo.variables import VariableTracker

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.trackers import Translator, const, is_a
from dynamo_subclass_fix.tracing.classes import MISSING, find_in_mro
from dynamo_subclass_fix.tracing.dispatch.torch_function import is_not_implemented
from dynamo_subclass_fix.tracing.python.attributes import special_method
from dynamo_subclass_fix.tracing.python.class_lookup import find_member
from dynamo_subclass_fix.tracing.trackers import Instance, NativeFunction

_STEMS = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor", "lshift", "rshift"]
Operator = Callable[..., object]

#: Each operator, and the stem of its special methods.
ARITHMETIC: dict[Operator, str] = {getattr(operator, f"__{stem}__"): stem for stem in _STEMS}
IN_PLACE: dict[Operator, str] = {getattr(operator, f"__i{stem}__"): stem for stem in _STEMS}
COMPARISONS: dict[Operator, str] = {getattr(operator, stem): stem for stem in ("lt", "le", "gt", "ge", "eq", "ne")}
_SPELLED_AS_CALLS: dict[Operator, str] = {pow: "pow", divmod: "divmod"}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
BINARY_OPERATORS = {**ARITHMETIC, **IN_PLACE, **COMPARISONS, **_SPELLED_AS_CALLS}


def apply_operator(
    tx: Translator, function: Operator, left: VariableTracker, right: VariableTracker
) -> VariableTracker:
    stem, is_comparison = BINARY_OPERATORS[function], function in COMPARISONS
    reflected = f"__{_MIRRORED[stem]}__" if is_comparison else f"__r{stem}__"
    attempts = [(left, f"__{stem}__", right)]
    if is_comparison or _type_of(left) is not _type_of(right):
        first = _right_goes_first(tx, left, right, None if is_comparison else reflected)
        attempts.insert(0 if first else 1, (right, reflected, left))
    if function in IN_PLACE:
        attempts.insert(0, (left, f"__i{stem}__", right))
    for receiver, name, other in attempts:
        result = _try_method(tx, receiver, name, other)
        if result is not None and not is_not_implemented(result):
            return result
    if stem in ("eq", "ne"):
        return const((left is right) == (stem == "eq"))
    break_graph(Cause.FAILS_IN_EAGER, f"neither operand implements __{stem}__")


def _type_of(operand: VariableTracker) -> type | None:
    return operand.python_type() if is_a(operand, variables.TensorVariable) else None


def _right_goes_first(tx: Translator, left: VariableTracker, right: VariableTracker, reflected: str | None) -> bool:
    parent, child = _type_of(left), _type_of(right)
    if parent is None or child is None or parent is child or not issubclass(child, parent):
        return False
    if reflected is None:
        return True
    inherited, own = find_member(tx, parent, reflected), find_member(tx, child, reflected)
    return own is not None and (inherited is None or own.raw is not inherited.raw)


def _try_method(tx: Translator, receiver: VariableTracker, name: str, other: VariableTracker) -> VariableTracker | None:
    if is_a(receiver, Instance):
        method = special_method(tx, receiver, name)
        return None if method is None else method.call_function(tx, [other], {})
    if is_a(receiver, variables.SymNodeVariable) or is_scalar_constant(receiver):
        return None
    if is_a(receiver, variables.NumpyNdarrayVariable) and not name.startswith("__i"):
        return None  # NumPy defers to a tensor's `__array_priority__`.
    kind = receiver.python_type()
    member = find_in_mro(kind, name)
    if member is MISSING or member is vars(object).get(name):
        return None
    if issubclass(kind, Tensor) and member is find_in_mro(Tensor, name):
        return NativeFunction(member).call_function(tx, [receiver, other], {})
    if kind.__module__ == "builtins" and name.strip("_") in _MIRRORED:
        return None  # Built-in containers compare only with their own kind.
    return receiver.call_method(tx, name, [other], {})


def is_scalar_constant(tracker: VariableTracker) -> bool:
    return is_a(tracker, variables.ConstantVariable) and isinstance(tracker.value, (int, float, complex, type(None)))
