"""Arguments that Dynamo cannot work out while tracing, or only with a new graph for each value.

In `print(f"step {step}", loss.item())`, neither the text nor the number is needed before the print is made.
"""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable
from typing import Any

from torch._dynamo import variables
from torch._dynamo.variables.misc import NullVariable, StringFormatVariable
from torch._dynamo.variables.tensor import SymNodeVariable

from dynamo_subclass_fix.deferred_output.calls import Callee, callee_of
from dynamo_subclass_fix.deferred_output.capture import CannotDefer, Postponed, combine, is_unread_scalar
from dynamo_subclass_fix.deferred_output.script import Script
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.trackers import call_builtin, is_a, is_unrealised, unrealised_value

_CONVERSIONS = ("", "!s", "!r", "!a")
_FUNCTIONS = (str, repr, format, float, int, round)
_DATA = (
    NullVariable,
    Postponed,
    StringFormatVariable,
    SymNodeVariable,
    variables.ConstantVariable,
    variables.TensorVariable,
    variables.BaseListVariable,
)


def pending_callee(tx: Any) -> Any:
    """The function whose arguments are being evaluated, if only plain values have been so far."""
    for entry in reversed(tx.stack):
        entry = entry.unwrap()
        if is_unrealised(entry):
            if not callable(value := unrealised_value(entry)):
                continue
            if not _may_be_ours(value):  # Looking closer would add a guard.
                return None
            entry = entry.realize()
        if not isinstance(entry, _DATA) and not _only_converts(callee_of(tx, entry)):
            return entry
    return None


def _may_be_ours(function: Any) -> bool:
    while type(function) is functools.partial:
        function = function.func
    if type(function) not in (types.FunctionType, types.BuiltinFunctionType, types.MethodType, type):
        return False
    return str(function.__module__).partition(".")[0] in ("builtins", "_warnings", "logging", "tqdm")


def _only_converts(callee: Callee) -> bool:
    return any(callee.function is known for known in _FUNCTIONS) or (callee.name == "format" and _is_text(callee.owner))


def _is_text(variable: Any) -> bool:
    if is_unread_scalar(variable):
        return type(unrealised_value(variable)) is str
    variable = variable.unwrap()
    if is_a(variable, variables.ConstantVariable):
        return type(variable.value) is str
    return is_a(variable, StringFormatVariable)


def operation_needs_values(function: Callable[..., Any], left: Any, right: Any) -> bool:
    """Whether this is `"%d" % n`, `"n is " + str(n)`, or arithmetic on a postponed number."""
    if _is_text(left):
        if function is operator.mod:
            return not is_a(right.unwrap(), variables.ConstantVariable)
        return (
            function is operator.add and _is_text(right) and any(is_a(v, StringFormatVariable) for v in (left, right))
        )
    return any(is_a(operand, Postponed) for operand in (left, right))


def postpone_operation(tx: Any, function: Callable[..., Any], left: Any, right: Any) -> Any:
    result = _postpone(tx, function, [left, right])
    return StringFormatVariable("{}", [result], {}) if result and _is_text(left) else result


def refuse_identity_test(tx: Any, instruction: Any) -> bool:
    """Dynamo would take `flag.item() is True` for false, since the two are variables of different kinds."""
    if any(is_a(operand, Postponed) for operand in tx.stack[-2:]):
        break_graph(Cause.OUTPUT_RESULT_USED, "a number that is only worked out after the graph is tested with `is`")
    return False


def postpone_field(tx: Any, value: Any, spec: Any, conversion: int) -> Any:
    if not spec.is_python_constant():
        return None
    if not is_unread_scalar(value):
        is_shown_late_already = isinstance(value, (variables.TensorVariable, Postponed)) and not conversion
        if is_shown_late_already or value.is_python_constant():
            return None
    template = f"{{{_CONVERSIONS[conversion]}:{spec.as_python_constant()}}}"
    field = _postpone(tx, template.format, [value])
    return field and StringFormatVariable("{}", [field], {})


def conversion_of(callee: Callee, args: Any, kwargs: dict[str, Any]) -> tuple[Callable[..., Any], list[Any]] | None:
    """The function and operands of a call that turns a tensor into text or Python numbers."""
    if kwargs:
        return None
    if callee.name in ("item", "tolist") and not args:
        function, operands = operator.methodcaller(callee.name), [callee.owner]
    elif args and any(callee.function is known for known in _FUNCTIONS):
        function, operands = callee.function, list(args)
    else:
        return None
    return (function, operands) if isinstance(operands[0], (variables.TensorVariable, Postponed)) else None


def postpone_conversion(tx: Any, function: Callable[..., Any], operands: list[Any]) -> Any:
    gives_text = function in (str, repr, format)
    if not gives_text and tx.output.shape_env.allow_scalar_outputs and not isinstance(operands[0], Postponed):
        return None  # Dynamo has symbolic numbers for these, which the program can also compute with.
    result = _postpone(tx, function, operands)
    return StringFormatVariable("{}", [result], {}) if result and gives_text else result


def is_join(callee: Callee, args: Any, kwargs: dict[str, Any]) -> bool:
    return callee.name == "join" and len(args) == 1 and not kwargs and _is_text(callee.owner)


def postpone_join(tx: Any, separator: Any, parts: Any) -> Any:
    parts = call_builtin(tx, list, parts)
    result = None if parts.is_python_constant() else _postpone(tx, str.join, [separator, parts])
    return StringFormatVariable("{}", [result], {}) if result else separator.call_method(tx, "join", [parts], {})


def _postpone(tx: Any, function: Callable[..., Any], operands: list[Any]) -> Postponed | None:
    if tx.output.current_tracer.parent is not None:
        return None
    try:
        return Postponed(combine(function, map(Script.of(tx).camera(tx).take, operands)))
    except CannotDefer:
        return None  # Dynamo may yet manage; if not, it says why.
