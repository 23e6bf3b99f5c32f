"""The result that a `functools.lru_cache` really holds, as an input that is fetched before each call."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import SymNodeVariable, TupleVariable, VariableTracker
from torch.utils._pytree import tree_leaves

from dynamo_subclass_fix.torch_api.compilation import Note
from dynamo_subclass_fix.torch_api.dispatch_state import modes_around
from dynamo_subclass_fix.torch_api.frames import never_a_root_frame, set_frame_callback
from dynamo_subclass_fix.torch_api.guards import guard_identity
from dynamo_subclass_fix.torch_api.operators import active_autocasts, under_autocasts
from dynamo_subclass_fix.torch_api.sources import value_in
from dynamo_subclass_fix.torch_api.tensors import has_values_of
from dynamo_subclass_fix.torch_api.trackers import Arguments, Keywords, Translator, build, is_a, pin
from dynamo_subclass_fix.tracing.backward.assumptions import likeness_test
from dynamo_subclass_fix.tracing.boundary.inference import is_in_inference_mode

_INPUTS: Note[dict[object, VariableTracker]] = Note("results of caches", dict)


class Entry:
    """What a cache has for some arguments. It keeps neither the cache nor an object of the program's alive."""

    def __init__(self, tx: Translator, cache: Any, args: Arguments, kwargs: Keywords) -> None:
        self._cache, self._args = weakref.ref(cache), [_key_of(tx, each) for each in args]
        self._kwargs = {name: _key_of(tx, each) for name, each in kwargs.items()}
        self._modes = is_in_inference_mode(tx.output), torch.is_grad_enabled(), active_autocasts()

    @property
    @never_a_root_frame
    def result(self) -> object:
        """Guards and generated code read this."""
        callback = set_frame_callback(None)
        try:
            return self._call(self._cache())
        finally:
            set_frame_callback(callback)

    def _call(self, function: Any) -> object:
        """In the modes of the place of the call, since the cache may have been emptied."""
        args, kwargs = [key() for key in self._args], {name: key() for name, key in self._kwargs.items()}
        if self._modes == (torch.is_inference_mode_enabled(), torch.is_grad_enabled(), active_autocasts()):
            return function(*args, **kwargs)
        is_inference, has_grad, autocasts = self._modes
        with contextlib.ExitStack() as modes:
            modes.enter_context(torch.inference_mode(is_inference))
            modes.enter_context(torch.set_grad_enabled(has_grad))
            modes.enter_context(torch._C._DisableAutocast())
            modes.enter_context(under_autocasts(autocasts))
            return function(*args, **kwargs)

    def as_input(self, tx: Translator) -> VariableTracker:
        with modes_around(tx.output):
            result = self.result
        key = self._cache, id(result), *(key() for key in (*self._args, *self._kwargs.values()))
        if key not in (inputs := _INPUTS.of(tx.output)):
            inputs[key] = build(tx, result, AttrSource(pin(tx, self), "result"))
        return inputs[key]

    def is_outdated(self, tx: Translator) -> bool:
        """Whether the body would now give something else."""
        cache: Any = self._cache()
        with modes_around(tx.output):
            old, new = tree_leaves(self.result), tree_leaves(self._call(cache.__wrapped__))
        return len(old) != len(new) or not all(map(_are_alike, old, new))


def _are_alike(old: object, new: object) -> bool:
    return has_values_of(old, new) if isinstance(old, Tensor) and isinstance(new, Tensor) else likeness_test(old)(new)


def is_value(tracker: VariableTracker) -> bool:
    return is_a(tracker, SymNodeVariable) or tracker.is_python_constant()


def _key_of(tx: Translator, tracker: VariableTracker) -> Callable[[], object]:
    """A size that may vary stands for what it is in this call."""
    tracker = tracker.realize()
    if is_value(tracker):
        value = tracker.sym_num.node.hint if is_a(tracker, SymNodeVariable) else tracker.as_python_constant()
    elif is_a(tracker, TupleVariable):
        kind, items = tracker.python_type(), [_key_of(tx, item) for item in tracker.items]
        return lambda: getattr(kind, "_make", kind)([item() for item in items])
    else:
        guard_identity(tracker.source)
        if type(value := value_in(tx, tracker.source)).__weakrefoffset__:
            return weakref.ref(value)
    return lambda: value
