"""Raising and catching within traced code. Dynamo inlines these helpers, which works alike on every release."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from torch._dynamo.variables.base import VariableTracker

from dynamo_subclass_fix.torch_api.trackers import Translator, call_builtin, const, pinned


def _raise(error: BaseException) -> NoReturn:
    raise error


def _attempt(function: Callable[..., Any], *args: Any) -> tuple[Any, ...]:
    try:
        return (function(*args),)
    except AttributeError:
        return ()


def raise_traced(tx: Translator, kind: type[Exception], message: str) -> NoReturn:
    """Raise an exception that the traced program can catch."""
    pinned(tx, _raise).call_function(tx, [call_builtin(tx, kind, const(message))], {})
    raise AssertionError("a traced raise returned")


def call_unless_missing(tx: Translator, function: VariableTracker, *args: VariableTracker) -> VariableTracker | None:
    """The result of the call, or None if it raises AttributeError."""
    results = pinned(tx, _attempt).call_function(tx, [function, *args], {}).unpack_var_sequence(tx)
    return results[0] if results else None
