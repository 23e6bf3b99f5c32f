"""Dynamo traces through `functools.lru_cache`, so each call runs the body that eager runs once.

The graph takes the cache's own result as an input instead. That would need a graph for each size or object among the
arguments, so with those it keeps the body, and a guard checks that the cache agrees.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._dynamo.code_context import code_context
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.variables import SymNodeVariable, TensorVariable, VariableTracker
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols, guard_scalar

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import is_fullgraph, proved_wrong
from dynamo_subclass_fix.torch_api.dispatch_state import has_own_modes
from dynamo_subclass_fix.torch_api.refusals import break_graph, summary_of
from dynamo_subclass_fix.torch_api.sources import cache_around, is_in_frame
from dynamo_subclass_fix.torch_api.tensors import times_written
from dynamo_subclass_fix.torch_api.trackers import Arguments, Keywords, Original, Translator, is_a
from dynamo_subclass_fix.tracing.classes import is_from_torch
from dynamo_subclass_fix.tracing.inherited.cached_bodies import Body
from dynamo_subclass_fix.tracing.inherited.cached_results import CacheCall
from dynamo_subclass_fix.tracing.python.contents import is_container, made_within_reach, outliving, snapshot_of
from dynamo_subclass_fix.tracing.python.objects import is_new_object
from dynamo_subclass_fix.tracing.state import is_ours, is_ours_to_mend
from dynamo_subclass_fix.tracing.trackers import leaves

#: A note on a cache, for the graphs that follow a break, which would not see that its contents have changed.
_IS_CHANGED = "dynamo_subclass_fix: its contents are changed"


def call_cached(
    original: Original, function: Any, tx: Translator, args: Arguments, kwargs: Keywords
) -> VariableTracker:
    cache = cache_around(tx, function)
    is_cache = cache is not None and not is_from_torch(cache) and cache.cache_info().maxsize != 0
    if not (is_cache and is_ours_to_mend(tx, call_cached)):
        return original(function, tx, args, kwargs)
    body = Body(tx, lambda: original(function, tx, args, kwargs))
    args = [*getattr(function, "self_args", list)(), *args]
    given = [each.realize() for each in leaves([*args, *kwargs.values()])]
    if body.effect:
        _refuse(cache, body.effect)
    if any(is_a(each, TensorVariable) for each in given) and not is_fullgraph(tx):
        _refuse(cache, "tells tensors apart by identity")
    if body.emits_output or body.asks_for_the_compiler or any(map(_is_new_key, given)):
        if _would_show(tx, cache, body):
            _refuse(cache, "what it uses or makes may change")
        return body.result
    if body.reads_a_change or has_own_modes(tx):
        _refuse(cache, "depends on something that the compiled code has changed")
    if not all(is_a(each, SymNodeVariable) or each.is_python_constant() or each.source for each in given):
        _refuse(cache, "is given an object that the compiled code has made")
    call = CacheCall(tx, cache, args, kwargs)
    is_general = bool(call.sources) and all(map(is_in_frame, call.sources)) and _depends_only_on(given, body)
    try:
        if is_general and not _would_show(tx, cache, body) and call.guard_agreement(tx):
            return body.result
        return call.as_input(tx, given)
    except TypeError as error:
        break_graph(Cause.FAILS_IN_EAGER, f"`{cache.__name__}` fails with {summary_of(error)}")


def _depends_only_on(given: Arguments, body: Body) -> bool:
    """Any other input of the graph could change with no guard to tell, so each number among them gets one."""
    returned = [each.as_proxy().node for each in leaves([body.result]) if is_a(each, SymNodeVariable)]
    values = [node.meta.get("example_value") for node in (*body.operands, *returned)]
    if any(isinstance(value, Tensor) for value in values):
        return False
    own = free_symbols([each.sym_num for each in given if is_a(each, SymNodeVariable)])
    for value in values:
        if isinstance(value, (torch.SymInt, torch.SymFloat)) and not free_symbols(value) <= own:
            guard_scalar(value)
    return True


def _refuse(cache: Any, reason: str) -> NoReturn:
    break_graph(Cause.CACHED_CALL, f"`{cache.__name__}` is cached, and {reason}")


def _is_new_key(tracker: VariableTracker) -> bool:
    """Whether it is not known before the call, and so is traced like a key that the cache has not met."""
    if is_a(tracker, SymNodeVariable):
        return tracker.sym_num.node.hint is None
    if is_a(tracker, TensorVariable):
        return tracker.source is None or not is_in_frame(tracker.source)
    return is_new_object(tracker) and tracker.python_type().__hash__ is object.__hash__


def _would_show(tx: Translator, cache: Any, body: Body) -> bool:
    """Whether the program could tell that the graph runs the body again."""
    results = list(filter(_is_mutable, made_within_reach(tx, [body.result]).values()))
    earlier, notes = _contents_of(tx, results, body.operands), code_context.get_context(cache)

    def shows() -> bool:
        if _contents_of(tx, results, body.operands) != earlier:
            notes[_IS_CHANGED] = True
        is_kept = not is_fullgraph(tx) and not outliving(tx.output.root_tx).isdisjoint(map(id, results))
        return _IS_CHANGED in notes or is_kept

    return proved_wrong(tx, _would_show, shows)


def _is_mutable(tracker: VariableTracker) -> bool:
    return is_container(tracker) or is_new_object(tracker) or is_a(tracker, TensorVariable)


def _contents_of(tx: Translator, trackers: Arguments, nodes: list[Node]) -> list[object]:
    return [*map(times_written, nodes), *snapshot_of(tx, trackers)]


def load_cache(original: Callable[..., None], codegen: PyCodegen, value: Any, *args: object, **kwargs: object) -> None:
    """After a graph break, torch 2.4 would call the function within the cache."""
    is_cached = is_a(value, VariableTracker) and is_ours(codegen.tx.output) and cache_around(codegen.tx, value)
    original(codegen, value.source.base if is_cached else value, *args, **kwargs)
