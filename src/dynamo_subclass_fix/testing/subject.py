"""The class under test: its factory, and the tensors that the factory may be given."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import hypothesis
import torch
from hypothesis import strategies as st
from torch import Tensor

from dynamo_subclass_fix.testing import strategies
from dynamo_subclass_fix.testing.programs import DTYPES, Raised, Sample, Shape, attempt, shapes_up_to, smallest_first

Factory = Callable[[Tensor], Tensor]
Value = TypeVar("Value")


class FactoryError(Exception):
    """The factory gives no instance of a subclass, so no law can be checked."""


class SampleRejected(Exception):
    """The factory does not take this sample."""


class Limits(NamedTuple):
    shapes: Sequence[Shape] | None = None
    dtypes: Sequence[torch.dtype] | None = None


def limits(*, shapes: Any = None, dtypes: Any = None) -> Callable[[Factory], Factory]:
    """Decorate a factory with what it may be given. Each limit is a list, a predicate or a hypothesis strategy."""
    if shapes is not None:
        shapes = _choices("shapes", shapes, lambda: shapes_up_to(2**16, most_dims=2) + shapes_up_to(2048, most_dims=4))
        for shape in shapes:
            if not isinstance(shape, (tuple, list)) or not all(type(n) is int and n >= 0 for n in shape):
                raise ValueError(f"shapes must hold tuples of lengths, as in [(4, 8)], not {shape!r}")
        shapes = smallest_first(map(tuple, shapes))
    if dtypes is not None:
        dtypes = _choices("dtypes", [dtypes] if isinstance(dtypes, torch.dtype) else dtypes, lambda: DTYPES)
        for dtype in dtypes:
            if not isinstance(dtype, torch.dtype):
                raise ValueError(f"dtypes must hold dtypes, as in [torch.float32], not {dtype!r}")
        dtypes = list(dict.fromkeys(dtypes))

    def decorate(factory: Factory) -> Factory:
        @functools.wraps(factory, updated=())
        def limited(tensor: Tensor) -> Tensor:
            return factory(tensor)

        earlier = getattr(factory, "_limits", Limits())
        vars(limited)["_limits"] = Limits(shapes or earlier.shapes, dtypes or earlier.dtypes)
        return limited

    return decorate


def _choices(name: str, limit: Any, candidates: Callable[[], Sequence[object]]) -> list[object]:
    if isinstance(limit, st.SearchStrategy):
        choices: list[object] = []
        explore(limit, choices.append, examples=200)
    else:
        choices = list(filter(limit, candidates()) if callable(limit) else limit)
    if not choices:
        raise ValueError(f"the limit on {name} leaves none to try")
    return choices


def explore(strategy: st.SearchStrategy[Value], test: Callable[[Value], object], examples: int, seed: int = 0) -> None:
    """Run hypothesis the same way each time, whatever profile the surrounding test suite has loaded."""

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=examples,
        database=None,
        deadline=None,
        phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(strategy)
    def run(value: Value) -> None:
        test(value)

    run()


class Subject:
    def __init__(self, factory: Factory, backend: str = "aot_eager") -> None:
        if not callable(factory):
            raise FactoryError(f"the factory must be a function from a tensor to an instance, not {factory!r}")
        self.factory, self.backend = factory, backend
        self.limits: Limits = getattr(factory, "_limits", Limits())
        self.shapes = self.limits.shapes or strategies.DEFAULT_SHAPES
        self.dtypes = self.limits.dtypes or DTYPES

    @functools.cached_property
    def typical(self) -> Sample:
        """A sample that the factory takes: if possible a matrix, with lengths that cannot be mistaken for another."""

        def oddness(shape: Shape) -> tuple[bool, ...]:
            return len(shape) != 2, min(shape, default=0) < 4, len(set(shape)) < len(shape), shape[-1:] < (8,)

        first_rejection = None
        for shape in sorted(self.shapes, key=oddness):
            for dtype in self.dtypes:
                try:
                    Case(self, Sample(shape, dtype)).make()
                except SampleRejected as rejection:
                    first_rejection = first_rejection or (rejection, shape, dtype)
                else:
                    return Sample(shape, dtype)
        assert first_rejection is not None
        reason, shape, dtype = first_rejection
        raise FactoryError(
            f"the factory gave no instance for any tensor; for shape {shape} and {dtype}, {reason}. "
            "If it needs certain shapes or dtypes, name them with `limits`"
        ) from reason.__cause__


class Case(NamedTuple):
    subject: Subject
    sample: Sample

    def make(self, scaled_by: float = 1) -> Tensor:
        """A new instance, the same each time even if the factory draws random numbers."""
        subject, sample = self
        tensor = sample.build() if scaled_by == 1 else sample.build().mul_(scaled_by)
        with torch.random.fork_rng(devices=()):
            torch.default_generator.manual_seed(sample.seed)
            instance = attempt(subject.factory, tensor)
        if isinstance(instance, Raised):
            raise SampleRejected(f"{type(instance.error).__name__}: {instance.error}") from instance.error
        if not isinstance(instance, Tensor) or type(instance) is Tensor:
            raise SampleRejected(f"it returned a {type(instance).__name__}, not an instance of a tensor subclass")
        return instance

    def another(self) -> Case:
        return Case(self.subject, self.sample._replace(seed=self.sample.seed + 1))

    def resized(self) -> list[Case]:
        """Up to four cases of the same rank. Where the limits allow, they differ in their first length alone."""
        subject, sample = self
        if not sample.shape:
            return []
        first, *rest = sample.shape
        if subject.limits.shapes is None:
            shapes = [(first * factor, *rest) for factor in (7, 9, 11, 13)]
        else:
            same_rank = [shape for shape in subject.shapes if len(shape) == len(sample.shape)]
            alike = [shape for shape in same_rank if list(shape[1:]) == rest and shape[0] > 1]
            shapes = (alike if len(alike) > 1 else same_rank)[-4:]
        return [Case(subject, sample._replace(shape=shape)) for shape in shapes]
