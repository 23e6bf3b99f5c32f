"""print, warnings and logging."""

from __future__ import annotations

import builtins
import logging
import sys
import types
import warnings
from typing import Any

from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, Source
from torch._dynamo.variables import VariableTracker, ctx_manager

from dynamo_subclass_fix.deferred_output.calls import CallSite, CannotDefer, OwnVariable
from dynamo_subclass_fix.deferred_output.capture import as_it_will_be, constant
from dynamo_subclass_fix.deferred_output.filters import check_cannot_raise
from dynamo_subclass_fix.deferred_output.script import Script, defer
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.frames import frames_of, has_except_clause
from dynamo_subclass_fix.torch_api.trackers import Keywords, const, is_a, pinned

_LEVEL_NAMES = ("debug", "info", "warn", "warning", "error", "critical", "fatal")
LEVELS = {"exception": logging.ERROR, **{name: getattr(logging, name.upper()) for name in _LEVEL_NAMES}}
LOGGING_CALLS = frozenset({*LEVELS, "log"})


def is_print(function: object) -> bool:
    # Training scripts replace `builtins.print` with a function that calls the real one.
    return (
        type(function) is types.BuiltinFunctionType and function.__name__ == "print" and function.__self__ is builtins
    )


def defer_method(owner: Source, name: str, site: CallSite, once: bool = False) -> VariableTracker:
    return defer(as_it_will_be(AttrSource(owner, name)), site, once)


def is_standard_stream(value: Any) -> bool:
    """One written in Python may be traced by Dynamo, and then is none of our business."""
    is_standard = value is not None and (value is sys.stdout or value is sys.stderr)
    return is_standard and not isinstance(value.write, types.MethodType)


def use_stream(source: Source, name: str, site: CallSite) -> VariableTracker:
    if name == "write" and site.tx.next_instruction.opname != "POP_TOP":
        raise CannotDefer(Cause.OUTPUT_RESULT_USED, "its result is used")
    return defer_method(source, name, site)


def warn(site: CallSite) -> VariableTracker:
    for frame in frames_of(site.tx):
        if has_except_clause(frame) or any(map(_may_intercept_warnings, frame.stack)):
            raise CannotDefer(Cause.WARNING_CAUGHT, "an enclosing `try` or `with` may catch or filter the warning")
    script, has_no_effects_yet = Script.of(site.tx), site.tx.output.side_effects.is_empty()
    result = defer(constant(warnings.warn), site)
    if script.calls or not has_no_effects_yet:  # Otherwise it is made before the graph, at eager's time.
        check_cannot_raise(site)
    return result


def _may_intercept_warnings(stack_entry: VariableTracker) -> bool:
    if not is_a(stack_entry, ctx_manager.WithExitFunctionVariable):
        return False
    manager = stack_entry.ctx
    if isinstance(manager, (ctx_manager.GenericContextWrappingVariable, ctx_manager.CatchWarningsCtxManagerVariable)):
        return True
    return not isinstance(manager, (ctx_manager.ContextWrappingVariable, OwnVariable))


def log_to_root(function: types.FunctionType, site: CallSite) -> VariableTracker:
    _check_needs_no_traceback(function.__name__, site.kwargs)
    return defer(constant(function), site)


def log(logger: logging.Logger, source: Source, name: str, site: CallSite) -> VariableTracker:
    """The level is tested by the deferred call, so changing it needs no new graph."""
    try:
        _check_needs_no_traceback(name, site.kwargs)
        return defer_method(source, name, site)
    except CannotDefer:
        # A call that its level silences can be left out, whatever it is given and wherever it is.
        is_stock = name in LEVELS and getattr(type(logger), name) is getattr(logging.Logger, name)
        if is_stock and name not in vars(logger) and not _guard_level(logger, source, LEVELS[name]):
            return const(None)
        raise


def _check_needs_no_traceback(name: str, kwargs: Keywords) -> None:
    for keyword, default in (("exc_info", name == "exception"), ("stack_info", False)):
        given = kwargs.get(keyword, const(default))
        if not given.is_python_constant() or given.as_python_constant():
            raise CannotDefer(Cause.LOGGED_TRACEBACK, "it logs a traceback, which is gone when the graph has run")


def is_enabled_for(logger: logging.Logger, source: Source, site: CallSite) -> VariableTracker:
    if len(site.given) != 1:
        raise CannotDefer(Cause.UNUSUAL_LOGGER, "it takes one level")
    return const(_guard_level(logger, source, site.given[0].guard_as_python_constant()))


def effective_level(logger: logging.Logger, source: Source, site: CallSite) -> VariableTracker:
    _guard_level(logger, source, logging.NOTSET)
    return const(logger.getEffectiveLevel())


def _guard_level(logger: Any, source: Source, level: int) -> bool:
    """Answer `isEnabledFor(level)`, and recompile when anything that the answer rests on changes."""
    kind = logging.LoggerAdapter if isinstance(logger, logging.LoggerAdapter) else logging.Logger
    if any(getattr(type(logger), name) is not getattr(kind, name) for name in ("isEnabledFor", "getEffectiveLevel")):
        raise CannotDefer(Cause.UNUSUAL_LOGGER, f"{type(logger).__name__} has its own way of testing levels")
    if kind is logging.LoggerAdapter:
        return _guard_level(logger.logger, AttrSource(source, "logger"), level)
    facts: list[Source] = [AttrSource(source, "disabled"), AttrSource(AttrSource(source, "manager"), "disable")]
    ancestor = logger
    while ancestor is not None and not ancestor.level:
        facts.append(AttrSource(source, "level"))
        ancestor, source = ancestor.parent, AttrSource(source, "parent")
    facts.append(source if ancestor is None else AttrSource(source, "level"))
    install_guard(*(fact.make_guard(GuardBuilder.CONSTANT_MATCH) for fact in facts))
    return logger.isEnabledFor(level)


def get_logger(site: CallSite) -> VariableTracker:
    """A name always gives the same logger."""
    if not all(name.is_python_constant() for name in site.given):
        raise CannotDefer(Cause.UNUSUAL_LOGGER, "the logger's name is not a constant")
    return pinned(site.tx, logging.getLogger(*(name.as_python_constant() for name in site.given)))
