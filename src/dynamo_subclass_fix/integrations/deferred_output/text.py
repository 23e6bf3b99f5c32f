"""Arguments that Dynamo cannot work out while tracing, or only with a new graph for each value.

In `print(f"step {step}", loss.item())`, neither the text nor the number is needed before the print is made.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from torch._dynamo import variables
from torch._dynamo.variables.lazy import LazyVariableTracker
from torch._dynamo.variables.misc import NullVariable, StringFormatVariable
from torch._dynamo.variables.tensor import SymNodeVariable

from dynamo_subclass_fix.compat.calls import Callee
from dynamo_subclass_fix.integrations.deferred_output.capture import Postponed, Refusal, combine, is_unread_scalar
from dynamo_subclass_fix.integrations.deferred_output.script import Script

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
        if issubclass(type(entry), LazyVariableTracker):
            if callable(getattr(entry._cache, "value", None)):
                return entry.realize()
        elif not isinstance(entry, _DATA):
            return entry
    return None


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


def _postpone(tx: Any, function: Callable[..., Any], operands: list[Any]) -> Postponed | None:
    if tx.output.current_tracer.parent is not None:
        return None
    try:
        return Postponed(combine(function, map(Script.of(tx).camera(tx).take, operands)))
    except Refusal:
        return None  # Dynamo may yet manage; if not, it says why.
