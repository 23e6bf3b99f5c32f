"""Picks the calls to defer out of all that Dynamo traces."""

from __future__ import annotations

import functools
import inspect
import logging
import types
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from torch._dynamo import variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.utils import count_calls
from torch._dynamo.variables.functions import FunctoolsPartialVariable
from torch._dynamo.variables.tensor import SymNodeVariable

from dynamo_subclass_fix.deferred_output import bars, messages, text
from dynamo_subclass_fix.deferred_output.calls import Callee, callee_of
from dynamo_subclass_fix.deferred_output.capture import CannotDefer, breaking_unless_deferred, constant
from dynamo_subclass_fix.deferred_output.old_releases import (
    FORMATS_SYMBOLS_BY_VALUE,
    REFUSES_BORROWED_METHODS,
    cache_around,
    is_ignored,
    object_of,
)
from dynamo_subclass_fix.deferred_output.script import Script
from dynamo_subclass_fix.deferred_output.switch import is_deferring
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.trackers import build, pending_writes


class LoggerMethod(NamedTuple):
    count_use: Callable[[], None]
    #: It remembers its messages and repeats none. Such a call is deferred even where breaks are allowed.
    once: bool


#: Methods that other libraries add to `logging.Logger`, by name. Their patches fill this in.
ADDED_LOGGER_METHODS: dict[str, LoggerMethod] = {}


class Route(NamedTuple):
    label: str
    trace: Callable[..., Any]


def call_function(original: Callable[..., None], tx: Any, fn: Any, args: Any, kwargs: dict[str, Any]) -> None:
    deferring = is_deferring(tx)
    if tx.export or not (deferring or ADDED_LOGGER_METHODS):
        return original(tx, fn, args, kwargs)
    target, all_args, all_kwargs = _without_partial(fn.realize(), args, kwargs)
    callee = callee_of(tx, target)
    result = None
    if route := _route(tx, target, callee, deferring):
        with breaking_unless_deferred(f"`{route.label}`"):
            result = route.trace(tx, all_args, all_kwargs)
    elif deferring:
        result = _trace_helper(tx, callee, all_args, all_kwargs)
    if result is not None:
        return tx.push(result)

    if cache := cache_around(tx, target):
        is_function = callee.owner is None
        return _call_cached(lambda: original(tx, fn, args, kwargs), tx, cache, is_function, all_args, all_kwargs)
    original(tx, fn, args, kwargs)
    if deferring and any(callee.function is lazy for lazy in (enumerate, zip, map, filter, reversed)):
        Script.of(tx).unsized.append(tx.stack[-1])
    return None


def _without_partial(fn: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    while isinstance(fn, FunctoolsPartialVariable):
        fn, args, kwargs = fn.func.realize(), [*fn.args, *args], {**fn.keywords, **kwargs}
    return fn, args, kwargs


def _route(tx: Any, variable: Any, callee: Callee, deferring: bool) -> Route | None:
    function = callee.function
    if isinstance(variable, variables.TorchInGraphFunctionVariable):
        return None
    if callee.owner is not None:
        owner = callee.owner.realize()
        if owner.source is None:
            return _route_bound_method(object_of(tx, owner), variable.source, callee.name, deferring)
        return _route_method(object_of(tx, owner), owner.source, callee.name, deferring)
    if type(function) is types.MethodType:
        return _route_bound_method(function.__self__, variable.source, function.__name__, deferring)
    if not deferring or function is None:
        return None
    route = _route_function(function)
    return None if route is None or is_ignored(function) else route


def _route_function(function: Any) -> Route | None:
    if messages.is_print(function):
        return Route("print", functools.partial(messages.defer_function, function))
    if function is warnings.warn:
        return Route("warnings.warn", messages.warn)
    if function is logging.getLogger:
        return Route("logging.getLogger", messages.get_logger)
    if bars.is_bar_class(function):
        return Route("tqdm", functools.partial(bars.make_bar, function))
    if type(function) is not types.FunctionType:
        return None
    name = function.__name__
    if name in messages.LOGGING_CALLS and function is getattr(logging, name):
        return Route(f"logging.{name}", functools.partial(messages.log_to_root, function))
    if bars.is_range_shortcut(function):
        return Route(name, functools.partial(bars.make_range_bar, function))
    return None


def _route_bound_method(owner: Any, method: Any, name: str, deferring: bool) -> Route | None:
    """A method that was bound outside, as in `self.say = logger.info`. `method` is its source, if it has one."""
    route = _route_method(owner, method and AttrSource(method, "__self__"), name, deferring)
    if route and method and not isinstance(owner, type):
        install_guard(AttrSource(method, "__func__").make_guard(GuardBuilder.ID_MATCH))
    return route


def _route_method(owner: Any, source: Any, name: str, deferring: bool) -> Route | None:
    kind = type(owner)
    if deferring and name == "write" and bars.is_bar_class(owner):
        return Route("tqdm.write", functools.partial(messages.defer_function, owner.write))
    if source is None:
        return None
    if deferring and name in ("write", "flush") and messages.is_standard_stream(owner):
        return Route(f"{kind.__name__}.{name}", functools.partial(messages.use_stream, source, name))
    if deferring and name in bars.METHODS and bars.is_bar_class(kind):
        return Route(f"tqdm.{name}", functools.partial(bars.call_outside_bar, owner, source, name))
    if not issubclass(kind, (logging.Logger, logging.LoggerAdapter)) or is_ignored(getattr(owner, name, None)):
        return None
    label = f"{kind.__name__}.{name}"
    if (added := ADDED_LOGGER_METHODS.get(name)) and hasattr(owner, name):
        once = added.once and hasattr(getattr(owner, name), "cache_info")
        if not (once or deferring):
            return None
        added.count_use()
        return Route(label, functools.partial(messages.defer_method, source, name, once=once))
    if not deferring:
        return None
    if name in messages.LOGGING_CALLS:
        return Route(label, functools.partial(messages.log, owner, source, name))
    query = {"isEnabledFor": messages.is_enabled_for, "getEffectiveLevel": messages.effective_level}.get(name)
    return Route(label, functools.partial(query, owner, source)) if query else None


def _trace_helper(tx: Any, callee: Callee, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls that emit nothing themselves: builtins on a bar, and conversions in a deferred call's arguments."""
    if any(map(bars.is_deferred_bar, args)) and (callee.function is zip or bars.is_deferred_bar(args[0])):
        return bars.apply_builtin(callee.function, tx, args, kwargs)
    if text.is_join(callee, args, kwargs) and _is_in_deferred_call(tx):
        return text.postpone_join(tx, callee.owner, args[0])
    conversion = text.conversion_of(callee, args, kwargs)
    return text.postpone_conversion(tx, *conversion) if conversion and _is_in_deferred_call(tx) else None


def _is_in_deferred_call(tx: Any) -> bool:
    pending = text.pending_callee(tx)
    if pending is None:
        return False
    target, _, _ = _without_partial(pending, [], {})
    callee = callee_of(tx, target)
    if callee.owner is not None and bars.is_deferred_bar(callee.owner):
        return True
    return callee.function is not logging.getLogger and _route(tx, target, callee, deferring=True) is not None


def _call_cached(trace: Callable[[], None], tx: Any, cache: Any, is_function: bool, args: Any, kwargs: Any) -> None:
    """Dynamo ignores `lru_cache`, which is how programs say a thing once. If the body emits, defer the whole call."""
    script = Script.of(tx)
    outer, operations = script.withheld, count_calls(tx.output.graph)
    script.withheld = 0
    try:
        trace()
    except Exception:
        if script.withheld:  # The program may catch this and go on.
            break_graph(Cause.OUTPUT_CACHED, f"`{cache.__name__}` is cached, emits output and does not return")
        raise
    finally:
        withheld, script.withheld = script.withheld, outer
    if not withheld:
        return
    result = tx.stack[-1]
    with breaking_unless_deferred(f"`{cache.__name__}`"):
        returns_nothing = result.is_python_constant() and result.as_python_constant() is None
        if not (is_function and returns_nothing and count_calls(tx.output.graph) == operations):
            raise CannotDefer(Cause.OUTPUT_CACHED, "it is cached, and does more than emit output")
        if any(isinstance(given, variables.TensorVariable) for given in (*args, *kwargs.values())):
            raise CannotDefer(Cause.OUTPUT_CACHED, "its cache tells tensors apart by identity")
        script.defer(tx, constant(cache), args, kwargs)


def format_field(tx: Any, value: Any, spec: Any, conversion: int) -> Any:
    if is_deferring(tx) and _is_in_deferred_call(tx):
        field = text.postpone_field(tx, value, spec, conversion)
        if field is not None:
            return field
    if not FORMATS_SYMBOLS_BY_VALUE and isinstance(value, SymNodeVariable):
        shown = str(value.sym_num)
        if not shown.isdigit():
            Script.of(tx).symbol_names.add(shown)
    return None


def operate(tx: Any, function: Callable[..., Any], left: Any, right: Any) -> Any:
    if text.operation_needs_values(function, left, right) and is_deferring(tx) and _is_in_deferred_call(tx):
        return text.postpone_operation(tx, function, left, right)
    return None


def read_attribute(original: Callable[..., Any], variable: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    if bars.is_bar_class(type(variable.value)) and is_deferring(tx):
        bars.note_attribute_read(tx, variable.value, name)
    if REFUSES_BORROWED_METHODS and variable.source is not None and name not in pending_writes(tx, variable):
        method = inspect.getattr_static(variable.value, name, None)
        if type(method) is types.MethodType and _emits(method.__self__) and is_deferring(tx):
            source = AttrSource(variable.source, name)
            owner = build(tx, method.__self__, AttrSource(source, "__self__"))
            return variables.UserMethodVariable(method.__func__, owner, source=source)
    found = original(variable, tx, name, *args, **kwargs)
    if type(found) is variables.UserMethodVariable and found.source is None and variable.source is not None:
        # Some releases forget where a method of another object was found.
        owner = callee_of(tx, found).owner
        if owner.source is None and _emits(object_of(tx, owner)) and is_deferring(tx):
            found.source = AttrSource(variable.source, name)
    return found


def _emits(owner: Any) -> bool:
    return issubclass(type(owner), (logging.Logger, logging.LoggerAdapter)) or bars.is_bar_class(type(owner))
