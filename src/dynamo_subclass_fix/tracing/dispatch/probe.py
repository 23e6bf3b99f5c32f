"""Asking eager torch what a call reports to `__torch_function__`.

`x + 1` reports `Tensor.add`, `F.softmax(x, 1)` moves its arguments into keywords, and `torch.as_tensor(x)` consults
no subclass. All this varies with the release, so we make the call on dummies and listen.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch._dynamo import variables
from torch._dynamo.variables import VariableTracker
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.trackers import (
    Arguments,
    Keywords,
    Translator,
    build,
    is_a,
    new_list,
    new_tuple,
    sequence_items,
)


class OverrideCall(NamedTuple):
    function: Callable[..., object]
    #: In the order of the arguments.
    types: list[type]
    args: Arguments
    #: None where eager passes no keywords at all.
    kwargs: Keywords | None


class _Heard(BaseException):
    """Ends the call. No `except Exception` within torch may stop it."""


class _Listener(TorchFunctionMode):
    def __torch_function__(self, func: object, types: object, args: object = (), kwargs: object = None) -> None:
        raise _Heard(func, types, args, kwargs)


@functools.cache
def _dummy_class(base: type, _index: int) -> type:
    return type("Dummy", (base,), {"__torch_function__": classmethod(lambda *_: NotImplemented)})


@functools.cache
def _dummy_values(dtype: torch.dtype, is_scalar: bool) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(() if is_scalar else (1,), dtype=dtype, device="meta")


class _Dummies:
    """Real objects that parse as the traced arguments do."""

    def __init__(self, overriding: Sequence[type]) -> None:
        self.classes = {
            kind: _dummy_class(Tensor if issubclass(kind, Tensor) else object, index)
            for index, kind in enumerate(overriding)
        }
        self._trackers: dict[int, tuple[object, VariableTracker]] = {}

    def make(self, tracker: VariableTracker) -> object:
        dummy = self._make(tracker.realize())
        self._trackers[id(dummy)] = (dummy, tracker)
        return dummy

    def _make(self, tracker: VariableTracker) -> object:
        if is_a(tracker, variables.SymNodeVariable):
            return tracker.python_type()(1000 + len(self._trackers))  # an object of its own, so that it can be found
        if is_a(tracker, variables.TensorVariable):
            kind = tracker.python_type()
            cls = self.classes.get(kind, Tensor if kind is Tensor else torch.nn.Parameter)
            return Tensor._make_subclass(cls, _dummy_values(tracker.dtype, tracker.ndim == 0))
        if is_a(tracker, variables.SliceVariable):
            return slice(*map(self.make, tracker.items))
        if (items := sequence_items(tracker)) is not None:
            return (list if is_a(tracker, variables.ListVariable) else tuple)(map(self.make, items))
        if is_a(tracker, variables.UserDefinedObjectVariable) and tracker.python_type() in self.classes:
            return self.classes[tracker.python_type()]()
        return tracker.as_python_constant() if tracker.is_python_constant() else object()

    def tracker_of(self, tx: Translator, value: object) -> VariableTracker:
        if id(value) in self._trackers:
            return self._trackers[id(value)][1]
        if isinstance(value, (list, tuple)):
            items = [self.tracker_of(tx, item) for item in value]
            return new_list(tx, items) if isinstance(value, list) else new_tuple(items)
        return build(tx, value)


def ask_eager(
    tx: Translator, function: Callable[..., object], args: Arguments, kwargs: Keywords, overriding: Sequence[type]
) -> OverrideCall | None:
    """What the call would report, if anything. `overriding` are the arguments' classes that have a say."""
    dummies = _Dummies(overriding)
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        dummy_args = [dummies.make(arg) for arg in args]
        dummy_kwargs = {name: dummies.make(arg) for name, arg in kwargs.items()}
    try:
        with torch._C._EnableTorchFunction(), _Listener():
            function(*dummy_args, **dummy_kwargs)
    except _Heard as heard:
        reported, heard_types, heard_args, heard_kwargs = heard.args
    except TypeError as error:
        break_graph(Cause.FAILS_IN_EAGER, f"torch refuses these arguments: {str(error).splitlines()[0]}")
    except (RuntimeError, ValueError, IndexError):
        return None  # It went on to compute, on tensors that have no data.
    else:
        return None
    real_types = {dummy: kind for kind, dummy in dummies.classes.items()}
    kinds = [real_types.get(kind, kind) for kind in heard_types]
    if isinstance(function, types.FunctionType):
        if _stem(reported) != _stem(function):
            return None  # The report came from a call within the function.
        args = [dummies.tracker_of(tx, arg) for arg in heard_args]
        kwargs = {name: dummies.tracker_of(tx, arg) for name, arg in (heard_kwargs or {}).items()}
        return OverrideCall(reported, kinds, args, kwargs)
    return OverrideCall(reported, kinds, args, kwargs or None)


def _stem(function: object) -> str:
    return str(getattr(function, "__name__", "")).strip("_").removesuffix("_with_indices")
