"""Raising and catching within traced code. Dynamo inlines these helpers, which works alike on every release."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

from torch._dynamo.variables import VariableTracker

from dynamo_subclass_fix.torch_api.trackers import Translator, call_builtin, call_pinned, const


def _raise(error: BaseException) -> NoReturn:
    raise error


def _attempt(function: Callable[..., object], *args: object) -> tuple[object, ...]:
    try:
        return (function(*args),)
    except AttributeError:
        return ()


def raise_traced(tx: Translator, kind: type[Exception], message: str) -> NoReturn:
    """Raise an exception that the traced program can catch."""
    call_pinned(tx, _raise, call_builtin(tx, kind, const(message)))
    raise AssertionError("a traced raise returned")


def call_unless_missing(tx: Translator, function: VariableTracker, *args: VariableTracker) -> VariableTracker | None:
    """The result of the call, or None if it raises AttributeError."""
    results = call_pinned(tx, _attempt, function, *args).unpack_var_sequence(tx)
    return results[0] if results else None
