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
from torch._dynamo.source import AttrSource, Source
from torch._dynamo.utils import count_calls
from torch._dynamo.variables import VariableTracker
from torch._dynamo.variables.functions import FunctoolsPartialVariable

from dynamo_subclass_fix.deferred_output import bars, messages, old_releases, text
from dynamo_subclass_fix.deferred_output.calls import Callee, CallSite, CannotDefer, breaking_unless_deferred, callee_of
from dynamo_subclass_fix.deferred_output.capture import constant
from dynamo_subclass_fix.deferred_output.old_releases import is_ignored, object_of
from dynamo_subclass_fix.deferred_output.script import Script, defer
from dynamo_subclass_fix.deferred_output.switch import is_deferring
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.sources import cache_around
from dynamo_subclass_fix.torch_api.trackers import Arguments, Keywords, Translator, build, pending_writes


class LoggerMethod(NamedTuple):
    count_use: Callable[[], None]
    #: It remembers its messages and repeats none. Such a call is deferred even where breaks are allowed.
    once: bool


#: Methods that other libraries add to `logging.Logger`, by name. Their patches fill this in.
ADDED_LOGGER_METHODS: dict[str, LoggerMethod] = {}


class Route:
    """`trace(*operands, site)` traces the call, which messages name by `label`."""

    def __init__(self, label: str, trace: Callable[..., VariableTracker], *operands: object, **options: object) -> None:
        self.label, self.trace = label, functools.partial(trace, *operands, **options)


def call_function(
    original: Callable[..., None], tx: Translator, fn: VariableTracker, args: Arguments, kwargs: Keywords
) -> None:
    deferring = is_deferring(tx)
    if tx.export or not (deferring or ADDED_LOGGER_METHODS):
        return original(tx, fn, args, kwargs)
    target, site = _without_partial(fn.realize(), CallSite(tx, args, kwargs))
    callee = callee_of(tx, target)
    result = None
    if route := _route(tx, target, callee, deferring):
        with breaking_unless_deferred(f"`{route.label}`"):
            result = route.trace(site)
    elif deferring:
        result = _trace_helper(callee, site)
    if result is not None:
        return tx.push(result)

    if cache := cache_around(tx, target):
        return _call_cached(lambda: original(tx, fn, args, kwargs), cache, callee, site)
    original(tx, fn, args, kwargs)
    if deferring and any(callee.function is lazy for lazy in (enumerate, zip, map, filter, reversed)):
        Script.of(tx).unsized.append(tx.stack[-1])
    return None


def _without_partial(fn: VariableTracker, site: CallSite) -> tuple[VariableTracker, CallSite]:
    while isinstance(fn, FunctoolsPartialVariable):
        site = CallSite(site.tx, [*fn.args, *site.args], {**fn.keywords, **site.kwargs})
        fn = fn.func.realize()
    return fn, site


def _route(tx: Translator, variable: VariableTracker, callee: Callee, deferring: bool) -> Route | None:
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


def _route_function(function: object) -> Route | None:
    if messages.is_print(function):
        return Route("print", defer, constant(function))
    if function is warnings.warn:
        return Route("warnings.warn", messages.warn)
    if function is logging.getLogger:
        return Route("logging.getLogger", messages.get_logger)
    if bars.is_bar_class(function):
        return Route("tqdm", bars.make_bar, function)
    if type(function) is not types.FunctionType:
        return None
    name = function.__name__
    if name in messages.LOGGING_CALLS and function is getattr(logging, name):
        return Route(f"logging.{name}", messages.log_to_root, function)
    if bars.is_range_shortcut(function):
        return Route(name, bars.make_range_bar, function)
    return None


def _route_bound_method(owner: object, method: Source | None, name: str, deferring: bool) -> Route | None:
    """A method that was bound outside, as in `self.say = logger.info`. `method` is its source, if it has one."""
    route = _route_method(owner, method and AttrSource(method, "__self__"), name, deferring)
    if route and method and not isinstance(owner, type):
        install_guard(AttrSource(method, "__func__").make_guard(GuardBuilder.ID_MATCH))
    return route


def _route_method(owner: Any, source: Source | None, name: str, deferring: bool) -> Route | None:
    kind, label = type(owner), f"{type(owner).__name__}.{name}"
    if deferring and name == "write" and bars.is_bar_class(owner):
        return Route("tqdm.write", defer, constant(owner.write))
    if source is None:
        return None
    if deferring and name in ("write", "flush") and messages.is_standard_stream(owner):
        return Route(label, messages.use_stream, source, name)
    if deferring and name in bars.METHODS and bars.is_bar_class(kind):
        return Route(f"tqdm.{name}", bars.call_outside_bar, owner, source, name)
    if not issubclass(kind, (logging.Logger, logging.LoggerAdapter)) or is_ignored(getattr(owner, name, None)):
        return None
    if (added := ADDED_LOGGER_METHODS.get(name)) and hasattr(owner, name):
        once = added.once and hasattr(getattr(owner, name), "cache_info")
        if not (once or deferring):
            return None
        added.count_use()
        return Route(label, messages.defer_method, source, name, once=once)
    if not deferring:
        return None
    if name in messages.LOGGING_CALLS:
        return Route(label, messages.log, owner, source, name)
    query = {"isEnabledFor": messages.is_enabled_for, "getEffectiveLevel": messages.effective_level}.get(name)
    return Route(label, query, owner, source) if query else None


def _trace_helper(callee: Callee, site: CallSite) -> VariableTracker | None:
    """Calls that emit nothing themselves: builtins on a bar, and conversions in a deferred call's arguments."""
    tx, args, _ = site
    if any(map(bars.is_deferred_bar, args)) and (callee.function is zip or bars.is_deferred_bar(args[0])):
        return bars.apply_builtin(callee.function, site)
    if text.is_join(callee, site) and is_in_deferred_call(tx):
        return text.postpone_join(tx, callee.owner, args[0])
    operands = text.converted_operands(callee, site)
    return text.postpone_conversion(tx, callee, operands) if operands and is_in_deferred_call(tx) else None


def is_in_deferred_call(tx: Translator) -> bool:
    pending = text.pending_callee(tx) if is_deferring(tx) else None
    if pending is None:
        return False
    target, _ = _without_partial(pending, CallSite(tx, [], {}))
    callee = callee_of(tx, target)
    if callee.owner is not None and bars.is_deferred_bar(callee.owner):
        return True
    return callee.function is not logging.getLogger and _route(tx, target, callee, deferring=True) is not None


def _call_cached(trace: Callable[[], None], cache: Any, callee: Callee, site: CallSite) -> None:
    """Dynamo ignores `lru_cache`, which is how programs say a thing once. If the body emits, defer the whole call."""
    tx, script = site.tx, Script.of(site.tx)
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
        if not (callee.owner is None and returns_nothing and count_calls(tx.output.graph) == operations):
            raise CannotDefer(Cause.OUTPUT_CACHED, "it is cached, and does more than emit output")
        if any(isinstance(given, variables.TensorVariable) for given in site.given):
            raise CannotDefer(Cause.OUTPUT_CACHED, "its cache tells tensors apart by identity")
        defer(constant(cache), site)


def read_attribute(
    original: Callable[..., Any], variable: Any, tx: Translator, name: str, *args: object, **kwargs: object
) -> VariableTracker:
    if bars.is_bar_class(type(variable.value)) and is_deferring(tx):
        bars.note_attribute_read(tx, variable.value, name)
    if (
        old_releases.REFUSES_BORROWED_METHODS
        and variable.source is not None
        and name not in pending_writes(tx, variable)
    ):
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


def _emits(owner: object) -> bool:
    return issubclass(type(owner), (logging.Logger, logging.LoggerAdapter)) or bars.is_bar_class(type(owner))
