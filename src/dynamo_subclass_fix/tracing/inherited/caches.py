"""Dynamo traces through `functools.lru_cache`, so each call runs the body that eager runs once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._dynamo.code_context import code_context
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables import TensorVariable, VariableTracker
from torch.fx import Node

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import is_fullgraph, proved_wrong
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.sources import cache_around
from dynamo_subclass_fix.torch_api.targets import memory_written_by, new_nodes
from dynamo_subclass_fix.torch_api.tensors import is_trained_leaf, memory_of, times_written
from dynamo_subclass_fix.torch_api.trackers import Arguments, Keywords, Translator, is_a, pending_writes, unwrapped
from dynamo_subclass_fix.tracing.backward.local_state import is_container, items_in, made_within_reach, outliving
from dynamo_subclass_fix.tracing.backward.lookups import watching
from dynamo_subclass_fix.tracing.backward.recomputing import noting_draws
from dynamo_subclass_fix.tracing.classes import is_from_torch
from dynamo_subclass_fix.tracing.python.objects import is_new_object
from dynamo_subclass_fix.tracing.state import is_ours, is_ours_to_mend
from dynamo_subclass_fix.tracing.trackers import fake_of

#: Marks a cache for the graphs that follow a break, which would not see that its contents have changed.
_IS_CHANGED = "dynamo_subclass_fix: is changed"


def call_cached(
    original: Callable[..., None], tx: Translator, callee: VariableTracker, args: Arguments, kwargs: Keywords
) -> None:
    """The graph breaks where running the body again would show."""
    if (cache := cache_around(tx, callee.realize())) is None or is_from_torch(cache):
        return original(tx, callee, args, kwargs)
    effect, operands = _trace_body(tx, lambda: original(tx, callee, args, kwargs))
    results = list(filter(_is_mutable, made_within_reach(tx, [tx.stack[-1]]).values()))
    earlier = _contents_of(tx, results, operands)
    given = [each for each in map(unwrapped, (*args, *kwargs.values())) if is_a(each, TensorVariable)]

    def is_wrong() -> bool:
        if not is_ours(tx.output):
            return False
        marks = code_context.get_context(cache)
        if _contents_of(tx, results, operands) != earlier:
            marks[_IS_CHANGED] = True
        if effect or _IS_CHANGED in marks or any(is_trained_leaf(fake_of(each)) for each in given):
            return True
        return not is_fullgraph(tx) and bool(given or outliving(tx.output.root_tx) & set(map(id, results)))

    if proved_wrong(tx, call_cached, is_wrong) and is_ours_to_mend(tx, call_cached):
        reason = effect or "what it uses or makes may change"
        break_graph(Cause.CACHED_CALL, f"`{cache.__name__}` is cached, and {reason}")
    return None


def _trace_body(tx: Translator, trace: Callable[[], None]) -> tuple[str | None, list[Node]]:
    """Gives a clause that names its effect, if it has one, and the nodes from outside that it computes with."""
    changed: Arguments = []

    def note_change(check: Callable[..., object], effects: SideEffects, item: VariableTracker) -> object:
        changed.append(item)
        return check(effects, item)

    python_draws, graph = len(tx.output.random_calls), tx.output.current_tracer.graph
    noting_changes = watching(SideEffects, "check_allowed_side_effect", note_change)
    with new_nodes(graph) as nodes, noting_draws(tx) as draws, noting_changes:
        trace()
    own = {node for node in nodes if node.op.startswith("call_")}
    operands = [each for node in own for each in node.all_input_nodes if each not in own]
    if any(draws) or len(tx.output.random_calls) > python_draws:
        return "draws random numbers", operands
    is_writing = any(each.source is not None for each in changed) or memory_written_by(own) & memory_of(*operands)
    return "changes something outside it" if is_writing else None, operands


def _is_mutable(tracker: VariableTracker) -> bool:
    return is_container(tracker) or is_new_object(tracker) or is_a(tracker, TensorVariable)


def _contents_of(tx: Translator, trackers: Arguments, nodes: list[Node]) -> list[object]:
    """What differs once one of these tensors, containers or objects has been changed."""
    contents: list[object] = list(map(times_written, nodes))
    for tracker in trackers:
        parts = [*pending_writes(tx, tracker).values(), *(items_in(tracker) if is_container(tracker) else ())]
        contents += [[id(unwrapped(part)) for part in parts if part is not None]]
        if is_a(tracker, TensorVariable):
            contents.append(times_written(tracker.as_proxy().node))
    return contents


def load_cache(original: Callable[..., None], codegen: PyCodegen, value: Any, *args: object, **kwargs: object) -> None:
    """After a graph break, torch 2.4 would call the function within the cache."""
    is_cached = is_a(value, VariableTracker) and is_ours(codegen.tx.output) and cache_around(codegen.tx, value)
    original(codegen, value.source.base if is_cached else value, *args, **kwargs)
