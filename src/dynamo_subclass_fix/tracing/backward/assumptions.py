"""What a compiled backward pass took for granted, and the check of it when that pass starts."""

from __future__ import annotations

import collections
import contextlib
import enum
import inspect
import operator
import threading
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from dynamo_subclass_fix.torch_api.autograd import keeps_graph
from dynamo_subclass_fix.torch_api.introspection import stored_attributes
from dynamo_subclass_fix.torch_api.operators import active_autocasts
from dynamo_subclass_fix.torch_api.tensors import tensor_property

#: Answers, when backward starts, with what has gone wrong since the forward pass, if anything has.
Check = Callable[[], "str | None"]
#: A way into a value: pairs of "is it an attribute?" and a name or a key.
Path = tuple[tuple[bool, Any], ...]

_ABSENT = object()
COMPARED_BY_VALUE = (
    int,
    float,
    complex,
    str,
    bytes,
    type(None),
    enum.Enum,
    type,
    types.FunctionType,
    types.BuiltinFunctionType,
    torch.dtype,
    torch.device,
)


class Question(NamedTuple):
    """A last step of a path, for a value of which the program has only asked how it compares with a constant."""

    compare: Callable[[Any, Any], object]
    constant: object
    is_on_the_left: bool

    def ask(self, value: object) -> object:
        return self.compare(value, self.constant) if self.is_on_the_left else self.compare(self.constant, value)


class Assumption(Protocol):
    def __call__(self, subject: Any, /) -> Check:
        """Make a check from an object as the forward pass has left it."""


def changed(what: str) -> str:
    return (
        f"{what} changed between the forward and the backward pass, and the compiled backward pass would use the old "
        "value. Change it before the forward pass, or keep the operation that needs it under `torch.compiler.disable`"
    )


def before_backward(results: object, hook: Callable[[object], None]) -> None:
    tensors = [result for result in tree_flatten(results)[0] if isinstance(result, Tensor)]
    nodes = set()
    for tensor in tensors:
        with contextlib.suppress(RuntimeError):  # A view whose base has changed may have no backward pass any more.
            nodes.add(tensor_property(tensor, "grad_fn"))
    for node in nodes - {None}:
        node.register_prehook(hook)


class Assumptions:
    """Those of one graph. Each call of the graph fills in checks of its own, once its side effects are made."""

    def __init__(self) -> None:
        self.is_needed = False
        #: Whether overrides fire in the backward pass, for each part of it whose result depends on that.
        self._dispatch: set[bool] = set()
        #: The part of the backward pass that forbids autocast, if one does.
        self._in_full_precision = ""
        self._latest = threading.local()

    def expect_dispatch(self, is_on: bool) -> None:
        self.is_needed = True
        self._dispatch.add(is_on)

    def expect_no_autocast(self, part: str) -> None:
        self.is_needed, self._in_full_precision = True, part

    def attach(self, results: object) -> None:
        """Have the checks of this call run before any gradient flows back from its results."""
        checks: list[Check] = [self._check_dispatch, self._check_autocast]

        def check(_: object) -> None:
            for problem in filter(None, (check() for check in checks)):
                raise RuntimeError(f"dynamo_subclass_fix: {problem}.")
            if not keeps_graph():
                checks.clear()  # Some hold tensors, which autograd lets go of now.

        self._latest.checks = checks
        before_backward(results, check)

    @torch._dynamo.disable
    def _add(self, assumed: tuple[Assumption, object]) -> None:
        assumption, subject = assumed
        if hasattr(self._latest, "checks"):  # Dynamo calls no graph whose results are all unused.
            self._latest.checks.append(assumption(subject))

    #: The journal adds a check by assigning to this.
    next = property(None, _add)

    def _check_autocast(self) -> str | None:
        if not (self._in_full_precision and active_autocasts()):
            return None
        return (
            f"`backward()` is called under `autocast`, but {self._in_full_precision} was compiled in full precision. "
            "Call it after the `with` block, or decorate a backward of your own with `torch.amp.custom_bwd`"
        )

    def _check_dispatch(self) -> str | None:
        is_on = torch._C._is_torch_function_enabled()
        if self._dispatch <= {is_on}:
            return None
        return (
            f"`__torch_function__` is {'on' if is_on else 'off'} in this backward pass, as the loss is "
            f"{'a plain tensor' if is_on else 'of a subclass'}, but an `autograd.Function`'s backward or a "
            "checkpoint was compiled for the opposite. Compute on `tensor.as_subclass(torch.Tensor)` in it, "
            "or convert the loss"
        )


class AttributeStays(NamedTuple):
    """The attribute of an instance or a class keeps its value, as does all that the program used within it."""

    name: str
    paths: Paths

    def __call__(self, subject: object) -> Check:
        # A strong reference to a result would close a cycle through its `grad_fn`, which no collection breaks.
        reference, tests = weakref.ref(subject), list(map(likeness_test, self._values(subject)))
        what = f"`{self.name}` of {subject.__name__ if isinstance(subject, type) else f'a {type(subject).__name__}'}"

        def check() -> str | None:
            subject = reference()
            stays = subject is None or all(test(value) for test, value in zip(tests, self._values(subject)))
            return None if stays else changed(what)

        return check

    def _values(self, subject: object) -> list[object]:
        return self.paths.follow(_stored(subject, self.name))


class Paths:
    """Ways into one value. A model's have most of their steps in common, and each of those is taken once."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.paths, places = list(paths), dict[Path, int]({(): 0})
        self._steps: list[tuple[int, Callable[[Any], object]]] = []
        for start in (path[:length] for path in self.paths for length in range(1, len(path) + 1)):
            if start not in places:
                places[start] = len(places)
                self._steps.append((places[start[:-1]], _taking(*start[-1])))
        self._ends = [places[path] for path in self.paths]

    def follow(self, root: object) -> list[object]:
        """What lies at the end of each, or a mark of its absence."""
        values = [root]
        with torch._C.DisableTorchFunction():
            for place, take in self._steps:
                try:
                    values.append(_ABSENT if values[place] is _ABSENT else take(values[place]))
                except (AttributeError, LookupError, TypeError):
                    values.append(_ABSENT)
        return [values[end] for end in self._ends]


def _taking(is_attribute: bool, key: Any) -> Callable[[Any], object]:
    if type(key) is Question:
        return key.ask
    return operator.attrgetter(key) if is_attribute else operator.itemgetter(key)


def _stored(subject: Any, name: str) -> object:
    if name in ("__dict__", "requires_grad") and issubclass(type(subject), Tensor):
        return object.__getattribute__(subject, name) if name == "__dict__" else tensor_property(subject, name)
    if not issubclass(type(subject), type) and name in (held := stored_attributes(subject)):
        return held[name]
    return inspect.getattr_static(subject, name, _ABSENT)


def likeness_test(value: object) -> Callable[[object], bool]:
    """Other objects are known by their class and length. What was used of their content has paths of its own."""
    kind = type(value)
    if issubclass(kind, Tensor):
        reference = weakref.ref(value)
        return lambda now: now is reference()
    if issubclass(kind, COMPARED_BY_VALUE) or value is _ABSENT:
        return lambda now: now is value or (type(now) is kind and now == value)
    if isinstance(value, (list, tuple, dict, set, collections.deque)):
        length = len(value)
        return lambda now: type(now) is kind and len(now) == length  # type: ignore[arg-type]
    return lambda now: type(now) is kind


def data_stays(tensor: Tensor) -> Check:
    """For a tensor whose `.data` the graph has assigned, so that autograd holds the new values and not the object."""

    def state(tensor: Tensor) -> object:
        with torch._C.DisableTorchFunction():
            return Tensor.data_ptr(tensor), tensor_property(tensor, "_version")

    reference, before, what = weakref.ref(tensor), state(tensor), f"the data of a {type(tensor).__name__}"
    return lambda: None if (now := reference()) is None or state(now) == before else changed(what)


def stay_frozen(weights: Iterable[Tensor]) -> Check:
    """For those of a reentrant checkpoint."""
    references = list(map(weakref.ref, weights))

    def check() -> str | None:
        alive = (weight for reference in references if (weight := reference()) is not None)
        is_thawed = any(tensor_property(weight, "requires_grad") for weight in alive)
        return changed("`requires_grad` of a weight in a reentrant checkpoint") if is_thawed else None

    return check
