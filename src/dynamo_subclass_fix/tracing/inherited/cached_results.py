"""The result that a `functools.lru_cache` really holds, which is fetched before each call of the graph."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.source import AttrSource, Source
from torch._dynamo.variables import SymNodeVariable, TupleVariable, VariableTracker
from torch.utils._pytree import tree_leaves

from dynamo_subclass_fix.torch_api.checksums import Checksum
from dynamo_subclass_fix.torch_api.compilation import Note
from dynamo_subclass_fix.torch_api.dispatch_state import modes_around
from dynamo_subclass_fix.torch_api.frames import never_a_root_frame, set_frame_callback
from dynamo_subclass_fix.torch_api.guards import guard_identity, guard_together
from dynamo_subclass_fix.torch_api.operators import active_autocasts, under_autocasts
from dynamo_subclass_fix.torch_api.sources import is_in_frame, value_in
from dynamo_subclass_fix.torch_api.tensors import has_values_of, plain_leaf
from dynamo_subclass_fix.torch_api.trackers import Arguments, Keywords, Translator, build, is_a, pin
from dynamo_subclass_fix.tracing.backward.assumptions import COMPARED_BY_VALUE, likeness_test
from dynamo_subclass_fix.tracing.boundary.inference import is_in_inference_mode

Reader = Callable[[Sequence[object]], object]
_INPUTS: Note[dict[object, VariableTracker]] = Note("results of caches", dict)
_MOST_REMEMBERED = 4096


class CacheCall:
    """It keeps neither the cache nor an object of the program's alive. "Values" are those of its `sources`."""

    def __init__(self, tx: Translator, cache: Any, args: Arguments, kwargs: Keywords) -> None:
        #: Where the objects and the varying sizes among the arguments come from.
        self.sources: list[Source] = []
        self._cache, self._args = weakref.ref(cache), [self._reader_of(each) for each in args]
        self._kwargs = {name: self._reader_of(each) for name, each in kwargs.items()}
        self._modes = is_in_inference_mode(tx.output), torch.is_grad_enabled(), active_autocasts()
        self._first_values = [_held_weakly(value_in(tx, source)) for source in self.sources]
        self._agreeing: dict[object, list[Callable[[object], bool]]] = {}

    def _reader_of(self, tracker: VariableTracker) -> Reader:
        tracker, start = tracker.realize(), len(self.sources)
        if is_a(tracker, SymNodeVariable):
            node = tracker.sym_num.node
            symbols, kind, formula = list(node.expr.free_symbols), node.pytype, node.expr
            self.sources += [max(node.shape_env.var_to_sources[each], key=is_in_frame) for each in symbols]
            evaluate = functools.lru_cache(lambda *sizes: kind(formula.subs(dict(zip(symbols, sizes)))))
            return lambda values: evaluate(*values[start : start + len(symbols)])
        if tracker.is_python_constant():
            constant = tracker.as_python_constant()
            return lambda _: constant
        if is_a(tracker, TupleVariable):
            kind, items = tracker.python_type(), list(map(self._reader_of, tracker.items))
            return lambda values: getattr(kind, "_make", kind)([item(values) for item in items])
        self.sources.append(tracker.source)
        return lambda values: values[start]

    @property
    @never_a_root_frame
    def result(self) -> object:
        """For the values that the graph was traced with. Guards and generated code read this."""
        return self._call(self._cache(), [value() for value in self._first_values])

    @never_a_root_frame
    def _call(self, function: Any, values: Sequence[object]) -> object:
        """In the modes of the place of the call, since the cache may have been emptied."""
        callback = set_frame_callback(None)
        try:
            args, kwargs = [read(values) for read in self._args], {k: read(values) for k, read in self._kwargs.items()}
            if self._modes == (torch.is_inference_mode_enabled(), torch.is_grad_enabled(), active_autocasts()):
                return function(*args, **kwargs)
            is_inference, has_grad, autocasts = self._modes
            with contextlib.ExitStack() as modes:
                modes.enter_context(torch.inference_mode(is_inference))
                modes.enter_context(torch.set_grad_enabled(has_grad))
                modes.enter_context(torch._C._DisableAutocast())
                modes.enter_context(under_autocasts(autocasts))
                return function(*args, **kwargs)
        finally:
            set_frame_callback(callback)

    def as_input(self, tx: Translator, given: Arguments) -> VariableTracker:
        """This ties the graph to the very objects and sizes that are given."""
        for tracker in given:
            if is_a(tracker, SymNodeVariable):
                tracker.evaluate_expr(tx.output)
            elif not tracker.is_python_constant():
                guard_identity(tracker.source)
        with modes_around(tx.output):
            result = self.result
        key = self._cache, id(result), *_identities([value() for value in self._first_values])
        if key not in (inputs := _INPUTS.of(tx.output)):
            inputs[key] = build(tx, result, AttrSource(pin(tx, self), "result"))
        return inputs[key]

    def guard_agreement(self, tx: Translator) -> bool:
        """If the cache has what the body would give now, have the graph run only while that is so."""
        with modes_around(tx.output):
            agrees = self._agrees(*(value() for value in self._first_values))
        if agrees:
            guard_together(self.sources, self._still_agrees, "a cache has what its function would give")
        return agrees

    def _still_agrees(self, *values: object) -> bool:
        try:
            return self._agrees(*values)
        except Exception:  # noqa: BLE001 - the frame is traced again, which raises this at its own place
            return False

    def _agrees(self, *values: object) -> bool:
        """The graph's other guards cover all that the body reads, so each result is compared only once."""
        cache: Any = self._cache()
        kept, key = tree_leaves(self._call(cache, values)), tuple(_identities(values))
        tests = self._agreeing.get(key)
        if tests is not None and len(tests) == len(kept) and all(test(each) for test, each in zip(tests, kept)):
            return True
        fresh = tree_leaves(self._call(cache.__wrapped__, values))
        if len(kept) != len(fresh) or not all(map(_are_alike, kept, fresh)):
            return False
        if len(self._agreeing) == _MOST_REMEMBERED:
            self._agreeing.clear()
        self._agreeing[key] = list(map(_sameness_test, kept))
        return True


def _held_weakly(value: object) -> Callable[[], object]:
    return weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value


def _identities(values: Sequence[object]) -> list[object]:
    return [value if type(value) in (int, float) else id(value) for value in values]


def _are_alike(old: object, new: object) -> bool:
    """Nothing tells that of other objects, so a result that holds one becomes an input of the graph."""
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        return has_values_of(old, new)
    return old is new or (isinstance(old, COMPARED_BY_VALUE) and likeness_test(old)(new))


def _sameness_test(value: object) -> Callable[[Any], bool]:
    if not isinstance(value, Tensor):
        held = _held_weakly(value)
        return likeness_test(value) if isinstance(value, COMPARED_BY_VALUE) else lambda now: now is held()
    with torch._C.DisableTorchFunction():  # No version counts a write through `.data`, or in inference mode.
        is_same_object, shape, checksum = likeness_test(value), value.shape, Checksum(plain_leaf(value))

    def is_unchanged(now: Tensor) -> bool:
        with torch._C.DisableTorchFunction():
            return is_same_object(now) and now.shape == shape and checksum.matches(plain_leaf(now))

    return is_unchanged
