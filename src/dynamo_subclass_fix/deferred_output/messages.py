"""print, warnings and logging."""

from __future__ import annotations

import builtins
import logging
import sys
import types
import warnings
from typing import Any

from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import ConstantVariable, ctx_manager

from dynamo_subclass_fix.deferred_output.calls import OwnVariable, has_except_clause
from dynamo_subclass_fix.deferred_output.capture import CannotDefer, as_it_will_be, constant
from dynamo_subclass_fix.deferred_output.script import Script
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.frames import frames_of
from dynamo_subclass_fix.torch_api.trackers import pinned

LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "exception": logging.ERROR,
    "critical": logging.CRITICAL,
    "fatal": logging.CRITICAL,
}
LOGGING_CALLS = frozenset({*LEVELS, "log"})


def is_print(function: Any) -> bool:
    # Training scripts replace `builtins.print` with a function that calls the real one.
    return (
        type(function) is types.BuiltinFunctionType and function.__name__ == "print" and function.__self__ is builtins
    )


def defer_function(function: Any, tx: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    Script.of(tx).defer(tx, constant(function), args, kwargs)
    return ConstantVariable.create(None)


def defer_method(owner: Any, name: str, tx: Any, args: Any, kwargs: dict[str, Any], once: bool = False) -> Any:
    Script.of(tx).defer(tx, as_it_will_be(AttrSource(owner, name)), args, kwargs, once)
    return ConstantVariable.create(None)


def is_standard_stream(value: Any) -> bool:
    """One written in Python may be traced by Dynamo, and then is none of our business."""
    is_standard = value is not None and (value is sys.stdout or value is sys.stderr)
    return is_standard and not isinstance(value.write, types.MethodType)


def use_stream(source: Any, name: str, tx: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if name == "write" and tx.next_instruction.opname != "POP_TOP":
        raise CannotDefer(Cause.OUTPUT_RESULT_USED, "its result is used")
    return defer_method(source, name, tx, args, kwargs)


def warn(tx: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    for frame in frames_of(tx):
        if has_except_clause(frame) or any(map(_may_intercept_warnings, frame.stack)):
            raise CannotDefer(Cause.WARNING_CAUGHT, "an enclosing `try` or `with` may catch or filter the warning")
    return defer_function(warnings.warn, tx, args, kwargs)


def _may_intercept_warnings(stack_entry: Any) -> bool:
    if not issubclass(type(stack_entry), ctx_manager.WithExitFunctionVariable):
        return False
    manager = stack_entry.ctx
    if isinstance(manager, (ctx_manager.GenericContextWrappingVariable, ctx_manager.CatchWarningsCtxManagerVariable)):
        return True
    return not isinstance(manager, (ctx_manager.ContextWrappingVariable, OwnVariable))


def log_to_root(function: Any, tx: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    _check_needs_no_traceback(function.__name__, kwargs)
    return defer_function(function, tx, args, kwargs)


def log(logger: Any, source: Any, name: str, tx: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The level is tested by the deferred call, so changing it needs no new graph."""
    try:
        _check_needs_no_traceback(name, kwargs)
        return defer_method(source, name, tx, args, kwargs)
    except CannotDefer:
        # A call that its level silences can be left out, whatever it is given and wherever it is.
        is_stock = name in LEVELS and getattr(type(logger), name) is getattr(logging.Logger, name)
        if is_stock and name not in vars(logger) and not _guard_level(logger, source, LEVELS[name]):
            return ConstantVariable.create(None)
        raise


def _check_needs_no_traceback(name: str, kwargs: dict[str, Any]) -> None:
    for keyword, default in (("exc_info", name == "exception"), ("stack_info", False)):
        given = kwargs.get(keyword, ConstantVariable.create(default))
        if not given.is_python_constant() or given.as_python_constant():
            raise CannotDefer(Cause.LOGGED_TRACEBACK, "it logs a traceback, which is gone when the graph has run")


def is_enabled_for(logger: Any, source: Any, tx: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    given = [*args, *kwargs.values()]
    if len(given) != 1:
        raise CannotDefer(Cause.UNUSUAL_LOGGER, "it takes one level")
    return ConstantVariable.create(_guard_level(logger, source, given[0].guard_as_python_constant()))


def effective_level(logger: Any, source: Any, tx: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    _guard_level(logger, source, logging.NOTSET)
    return ConstantVariable.create(logger.getEffectiveLevel())


def _guard_level(logger: Any, source: Any, level: int) -> bool:
    """Answer `isEnabledFor(level)`, and recompile when anything that the answer rests on changes."""
    kind = logging.LoggerAdapter if isinstance(logger, logging.LoggerAdapter) else logging.Logger
    if any(getattr(type(logger), name) is not getattr(kind, name) for name in ("isEnabledFor", "getEffectiveLevel")):
        raise CannotDefer(Cause.UNUSUAL_LOGGER, f"{type(logger).__name__} has its own way of testing levels")
    if kind is logging.LoggerAdapter:
        return _guard_level(logger.logger, AttrSource(source, "logger"), level)
    facts = [AttrSource(source, "disabled"), AttrSource(AttrSource(source, "manager"), "disable")]
    ancestor = logger
    while ancestor is not None and not ancestor.level:
        facts.append(AttrSource(source, "level"))
        ancestor, source = ancestor.parent, AttrSource(source, "parent")
    facts.append(source if ancestor is None else AttrSource(source, "level"))
    install_guard(*(fact.make_guard(GuardBuilder.CONSTANT_MATCH) for fact in facts))
    return logger.isEnabledFor(level)


def get_logger(tx: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A name always gives the same logger."""
    given = [*args, *kwargs.values()]
    if not all(name.is_python_constant() for name in given):
        raise CannotDefer(Cause.UNUSUAL_LOGGER, "the logger's name is not a constant")
    logger = logging.getLogger(*(name.as_python_constant() for name in given))
    return pinned(tx, logger)
