"""Arguments that Dynamo cannot work out while tracing, or only with a new graph for each value.

In `print(f"step {step}", loss.item())`, neither the text nor the number is needed before the print is made.
"""

from __future__ import annotations

import functools
import operator
import types
from typing import Any

from torch._dynamo.variables import BaseListVariable, ConstantVariable, TensorVariable, VariableTracker
from torch._dynamo.variables.misc import NullVariable, StringFormatVariable
from torch._dynamo.variables.tensor import SymNodeVariable

from dynamo_subclass_fix.deferred_output.calls import Callee, CallSite, CannotDefer, callee_of
from dynamo_subclass_fix.deferred_output.capture import Postponed, combine, is_unread_scalar
from dynamo_subclass_fix.deferred_output.script import camera_for
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.trackers import Translator, call_builtin, is_a, is_unrealised, unrealised_value

_CONVERSIONS = ("", "!s", "!r", "!a")
_FUNCTIONS = (str, repr, format, float, int, round)
_KNOWN_LATE = (TensorVariable, Postponed)
_DATA = (*_KNOWN_LATE, NullVariable, StringFormatVariable, SymNodeVariable, ConstantVariable, BaseListVariable)


def pending_callee(tx: Translator) -> VariableTracker | None:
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


def _may_be_ours(function: object) -> bool:
    while type(function) is functools.partial:
        function = function.func
    if type(function) not in (types.FunctionType, types.BuiltinFunctionType, types.MethodType, type):
        return False
    return str(function.__module__).partition(".")[0] in ("builtins", "_warnings", "logging", "tqdm")


def _only_converts(callee: Callee) -> bool:
    return any(callee.function is known for known in _FUNCTIONS) or (callee.name == "format" and is_text(callee.owner))


def is_text(variable: VariableTracker) -> bool:
    if is_unread_scalar(variable):
        return type(unrealised_value(variable)) is str
    variable = variable.unwrap()
    if is_a(variable, ConstantVariable):
        return type(variable.value) is str
    return is_a(variable, StringFormatVariable)


def operation_needs_values(function: object, left: VariableTracker, right: VariableTracker) -> bool:
    """Whether this is `"%d" % n`, `"n is " + str(n)`, or arithmetic on a postponed number."""
    if is_text(left):
        if function is operator.mod:
            return not is_a(right.unwrap(), ConstantVariable)
        return function is operator.add and is_text(right) and any(is_a(v, StringFormatVariable) for v in (left, right))
    return any(is_a(operand, Postponed) for operand in (left, right))


def refuse_identity_test(tx: Translator, instruction: object) -> bool:
    """Dynamo would take `flag.item() is True` for false, since the two are variables of different kinds."""
    if any(is_a(operand, Postponed) for operand in tx.stack[-2:]):
        break_graph(Cause.OUTPUT_RESULT_USED, "a number that is only worked out after the graph is tested with `is`")
    return False


def postpone_field(
    tx: Translator, value: VariableTracker, spec: VariableTracker, conversion: int
) -> VariableTracker | None:
    if not spec.is_python_constant():
        return None
    if not is_unread_scalar(value):
        is_shown_late_already = isinstance(value, _KNOWN_LATE) and not conversion
        if is_shown_late_already or value.is_python_constant():
            return None
    template = f"{{{_CONVERSIONS[conversion]}:{spec.as_python_constant()}}}"
    return postpone(tx, template.format, [value])


def converted_operands(callee: Callee, site: CallSite) -> list[VariableTracker]:
    """The operands of a call that turns a tensor into text or Python numbers. Any other call has none."""
    if site.kwargs:
        return []
    if callee.name in ("item", "tolist") and not site.args:
        operands = [callee.owner]
    else:
        operands = list(site.args) if any(callee.function is known for known in _FUNCTIONS) else []
    return operands if operands and isinstance(operands[0], _KNOWN_LATE) else []


def postpone_conversion(tx: Translator, callee: Callee, operands: list[VariableTracker]) -> VariableTracker | None:
    gives_text = callee.function in (str, repr, format)
    if not gives_text and tx.output.shape_env.allow_scalar_outputs and not isinstance(operands[0], Postponed):
        return None  # Dynamo has symbolic numbers for these, which the program can also compute with.
    return postpone(tx, callee.function or operator.methodcaller(callee.name), operands, gives_text)


def is_join(callee: Callee, site: CallSite) -> bool:
    return callee.name == "join" and len(site.args) == 1 and not site.kwargs and is_text(callee.owner)


def postpone_join(tx: Translator, separator: VariableTracker, parts: VariableTracker) -> VariableTracker:
    parts = call_builtin(tx, list, parts)
    result = None if parts.is_python_constant() else postpone(tx, str.join, [separator, parts])
    return result or separator.call_method(tx, "join", [parts], {})


def postpone(tx: Translator, function: Any, operands: list[Any], gives_text: bool = True) -> VariableTracker | None:
    if tx.output.current_tracer.parent is not None:
        return None
    try:
        result = Postponed(combine(function, *map(camera_for(tx).take, operands)))
    except CannotDefer:
        return None  # Dynamo may yet manage; if not, it says why.
    return StringFormatVariable("{}", [result], {}) if gives_text else result
