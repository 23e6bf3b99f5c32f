"""Let quantised blocks that are compiled one by one share their graphs when they generate.

Each block calls `cache.update(keys, values, self.layer_idx)`, and Dynamo would guard on that number. So the library's
method is traced for layer 0 of a window, which holds the one entry that the number selects on each call.
"""

from __future__ import annotations

import contextvars
import types
from collections.abc import Callable
from typing import Any

from torch._dynamo.guards import GuardBuilder
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import builder

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.compilation import Note, has_failed, restart
from dynamo_subclass_fix.torch_api.frames import frames_of, never_a_root_frame
from dynamo_subclass_fix.torch_api.guards import guard_with
from dynamo_subclass_fix.torch_api.slices import SliceAt, can_slice, manager_for
from dynamo_subclass_fix.torch_api.sources import is_in_frame, value_in
from dynamo_subclass_fix.torch_api.trackers import Arguments, Keywords, Translator, build, const, new_dict, pinned
from dynamo_subclass_fix.tracing.state import has_met_a_subclass

#: These use the number only to choose an entry of the lists below, and to count tokens in the first layer.
_UPDATES = ("Cache.update", "DynamicCache.update", "StaticCache.update")
_LISTS = ("layers", "key_cache", "value_cache")
#: The real lists, of which the graph has seen only a window.
_HIDDEN: Note[list[object]] = Note("lists behind a window", list)
_IS_UPDATING = contextvars.ContextVar("is updating", default=False)


def install(seams: Seams) -> None:
    seams.wrap(InstructionTranslatorBase, "inline_user_function_return", _inline, ("self", "fn", "args", "kwargs"))
    seams.wrap(GuardBuilder, "get_guard_manager_from_source", manager_for, expects=("self", "source"))
    seams.wrap(OutputGraph, "compile_subgraph", _check_lists, expects=("self", "tx"))
    seams.wrap(builder, "get_static_address_type", _address_type)


def _inline(
    original: Callable[..., object], tx: Translator, fn: Any, args: Arguments, kwargs: Keywords, *rest: Any, **more: Any
) -> object:
    code = fn.get_code()
    names = _lists_to_hide(tx, getattr(fn, "fn", None), args) if code.co_name == "update" else None
    if not names:
        if _HIDDEN.peek(tx.output) and not _IS_UPDATING.get() and _names_the_count(code):
            restart(tx, [_HIDDEN], "the graph reads the count of tokens")
        return original(tx, fn, args, kwargs, *rest, **more)
    cache, keys, values, index, *others = args
    sources = {name: SliceAt(cache.source, name, index.source, _Entry) for name in names}
    windows = new_dict(tx, {name: build(tx, value_in(tx, source), source) for name, source in sources.items()})
    guard_with(cache.source, _stays_in_place, lambda place: f"{place} does not offload")
    token = _IS_UPDATING.set(True)
    try:
        window = pinned(tx, _Window).call_function(tx, [cache, windows], {})
        return pinned(tx, fn.fn).call_function(tx, [window, keys, values, const(0), *others], kwargs)
    finally:
        _IS_UPDATING.reset(token)


def _lists_to_hide(tx: Translator, update: object, args: Arguments) -> list[str]:
    if not (isinstance(update, types.FunctionType) and update.__module__ == "transformers.cache_utils"):
        return []
    if update.__qualname__ not in _UPDATES or len(args) < 4 or _IS_UPDATING.get() or tx.export:
        return []
    sources = args[0].source, args[3].source
    if not all(source and is_in_frame(source) for source in sources):
        return []
    if has_failed(tx, _HIDDEN) or not has_met_a_subclass(tx.output) or not tx.output.is_root_tracer():
        return []
    if _HIDDEN.peek(tx.output):
        restart(tx, [_HIDDEN], "the graph has more than one block")
    cache, index = (value_in(tx, source) for source in sources)
    lists = {name: vars(cache)[name] for name in _LISTS if name in vars(cache)}
    effects = tx.output.side_effects
    if effects.has_pending_mutation(args[0].realize()) or not _stays_in_place(cache):
        return []
    if any(_names_the_count(frame.f_code) for frame in frames_of(tx)):
        return []
    if any(items in effects or not can_slice(items, index) for items in lists.values()):
        return []
    _HIDDEN.set(tx.output, list(lists.values()))
    return list(lists)


def _names_the_count(code: types.CodeType) -> bool:
    return "_seen_tokens" in (*code.co_names, *code.co_consts)


def _stays_in_place(cache: object) -> bool:
    return not vars(cache).get("offloading")


def _check_lists(original: Callable[..., object], output: OutputGraph, *args: object, **kwargs: object) -> object:
    if any(items in output.side_effects for items in _HIDDEN.peek(output) or ()):
        restart(output.root_tx, [_HIDDEN], "the graph reads a cache that it has updated")
    return original(output, *args, **kwargs)


def _address_type(original: Callable[[object], object], tensor: object) -> object:
    """A static cache asks for a guard on the identity of each tensor, but the window's differ from block to block."""
    kind = original(tensor)
    return "unguarded" if kind and _IS_UPDATING.get() else kind


class _Window:
    """The cache, as the traced method sees it."""

    def __init__(self, cache: object, lists: dict[str, list[object]]) -> None:
        self._cache = cache
        self._seen_tokens = 0  # `_Entry` does the counting.
        for name, items in lists.items():
            setattr(self, name, items)

    def __getattr__(self, name: str) -> object:
        return getattr(self._cache, name)


class _Entry(list[Any]):
    """One of the window's lists, as the generated code sees it. A change to it is made in the real list."""

    @never_a_root_frame
    def __init__(self, cache: Any, name: str, index: int) -> None:
        super().__init__(getattr(cache, name)[index : index + 1])
        self._cache, self._name, self._index = cache, name, index

    @never_a_root_frame
    def __setitem__(self, everything: Any, items: Any) -> None:
        cache, index = self._cache, self._index
        if (self._name, index) == ("key_cache", 0) and "_seen_tokens" in vars(cache):
            cache._seen_tokens += items[0].shape[-2] - (self[0].shape[-2] if self and len(self[0]) else 0)
        getattr(cache, self._name)[index : index + 1] = items
