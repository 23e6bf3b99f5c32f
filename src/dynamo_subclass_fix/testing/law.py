"""What a law is, and the search for the smallest example that breaks it."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import logging
import textwrap
import unittest
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import hypothesis
import torch
from hypothesis import strategies as st

from dynamo_subclass_fix.testing import strategies
from dynamo_subclass_fix.testing.programs import Program, Sample
from dynamo_subclass_fix.testing.subject import Case, Factory, SampleRejected, Subject, explore
from dynamo_subclass_fix.torch_api.tensors import is_wrapper_class

# A compilation takes a thousand times as long as the other checks, so laws that compile try and shrink less.
_SHRINKING_TRIES = {False: 300, True: 8}


class Broken(Exception):
    """Raised by a check: what it saw."""


class NotApplicable(Exception):
    """Raised by a check: why this example says nothing about the law."""


class Example(NamedTuple):
    sample: Sample
    program: Program | None = None

    def __str__(self) -> str:
        sample = self.sample
        text = f"x = factory(<shape {sample.shape}, {sample.dtype}, {sample.layout}, seed {sample.seed}>)"
        return f"{text}\n{self.program.source()}" if self.program else text


class LawViolation(AssertionError):
    """A law does not hold. The message has the law, the smallest example found, what was seen and the likely cure."""

    def __init__(self, law: Law, example: Example, seen: str, cure: str) -> None:
        self.law, self.example, self.seen = law, example, seen
        parts = {"law": law.statement, "example": str(example), "seen": seen, "cure": cure}
        lines = [f"  {label + ':':9}{textwrap.indent(text, ' ' * 11).lstrip()}" for label, text in parts.items()]
        super().__init__("\n".join([f"{law.name} does not hold", *lines]))


@dataclasses.dataclass(frozen=True)
class Law:
    name: str
    statement: str
    cure: str = dataclasses.field(repr=False)
    _test: Callable[..., None] = dataclasses.field(repr=False)
    _examples: int = dataclasses.field(repr=False)
    #: Tried first, on a typical sample. A law that has some is given a program as well as a sample.
    _programs: Sequence[Program] = dataclasses.field(repr=False)
    _compiles: bool = dataclasses.field(repr=False)
    #: For a class that is no wrapper, where `cure` speaks of the flatten protocol.
    _plain_cure: str | None = dataclasses.field(repr=False)

    def check(self, factory: Factory, *, backend: str = "aot_eager", examples: int | None = None, seed: int = 0) -> int:
        """Return the number of examples on which the law held.

        Raises `LawViolation` if it is broken, and `unittest.SkipTest`, with the reason, if it does not apply.
        """
        __tracebackhide__ = True
        if examples is not None and examples < 1:
            raise ValueError(f"examples must be at least 1, not {examples}")
        torch._dynamo.lookup_backend(backend)
        search = _Search(self, Subject(factory, backend))
        with torch.random.fork_rng(devices=()), _quiet():
            search.run(examples or self._examples, seed)
        if search.failure is not None:
            example, error = search.failure
            cause = error.__cause__ if isinstance(error, Broken) else error
            is_plain = not is_wrapper_class(type(Case(search.subject, search.subject.typical).make()))
            cure = self._plain_cure if is_plain and self._plain_cure else self.cure
            raise LawViolation(self, example, describe(error), cure) from cause
        if not search.held:
            raise unittest.SkipTest(search.reasons.most_common(1)[0][0])
        return search.held


def law(
    statement: str,
    *,
    cure: str,
    examples: int = 30,
    programs: Sequence[Program] = (),
    compiles: bool = False,
    plain_cure: str | None = None,
) -> Callable[[Callable[..., None]], Law]:
    """Make a law of `test(case)`, or of `test(case, program)` if there are `programs`."""
    return lambda test: Law(test.__name__, statement, cure, test, examples, tuple(programs), compiles, plain_cure)


def describe(error: BaseException) -> str:
    if isinstance(error, Broken):
        return str(error)
    error = getattr(error, "inner_exception", error)
    if (refusal := getattr(error, "refusal", None)) is not None:
        return f"{type(error).__name__}: {refusal.happened}"  # New releases start the text with the bare cause.
    advice = ("from user code", "Set TORCH", "You can suppress", "While executing", "Developer debug")
    lines = [line for line in str(error).splitlines() if line.strip()]
    end = next((index for index, line in enumerate(lines) if line.strip().startswith(advice)), len(lines))
    return f"{type(error).__name__}: " + "\n".join(textwrap.shorten(line, 400) for line in lines[: min(end, 4)])


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Torch logs a traceback for each failure, and shrinking fails many times. The violation has the last one."""
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.ERROR))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


class _Found(Exception):
    """Tells hypothesis to shrink."""


class _Search:
    def __init__(self, law: Law, subject: Subject) -> None:
        self.law, self.subject = law, subject
        self.held = 0
        self.reasons: collections.Counter[str] = collections.Counter()
        self.failure: tuple[Example, Exception] | None = None
        self._outcomes: dict[Example, Exception | None] = {}
        self._tries_left = _SHRINKING_TRIES[law._compiles]

    def run(self, examples: int, seed: int) -> None:
        programs = strategies.programs() if self.law._programs else st.none()
        first_programs: Sequence[Program | None] = self.law._programs or (None,)
        for program in first_programs:
            if self._breaks(Example(self.subject.typical, program)):
                if program is not None:
                    programs = st.just(self._culprit_in(program))
                break
        samples = strategies.samples(strategies.shapes(self.subject.shapes), strategies.dtypes(self.subject.dtypes))
        # `self.failure` has what was found. If the factory refuses all that is drawn, the typical sample decides.
        with contextlib.suppress(_Found, hypothesis.errors.Unsatisfiable):
            explore(st.builds(Example, samples, programs), self._for_hypothesis, examples, seed)

    def _culprit_in(self, program: Program) -> Program:
        """Halve a program of independent steps for as long as one half still breaks the law."""
        while program.side_by_side and len(program.steps) > 1:
            middle = len(program.steps) // 2
            halves = (program._replace(steps=steps) for steps in (program.steps[:middle], program.steps[middle:]))
            self._tries_left += 2
            half = next((half for half in halves if self._breaks(Example(self.subject.typical, half))), None)
            if half is None:
                break
            program = half
        return program

    def _for_hypothesis(self, example: Example) -> None:
        if self._breaks(example):
            raise _Found
        hypothesis.assume(not isinstance(self._outcomes.get(example), SampleRejected))

    def _breaks(self, example: Example) -> bool:
        if example not in self._outcomes:
            if self.failure is not None and self._tries_left <= 0:
                return False
            outcome = self._outcomes[example] = self._outcome(example)
            if self.failure is not None and not isinstance(outcome, SampleRejected):
                self._tries_left -= 1
        outcome = self._outcomes[example]
        if outcome is None or isinstance(outcome, (SampleRejected, NotApplicable)):
            return False
        # Hypothesis replays its smallest example last.
        if example.program is not None:
            example = example._replace(program=example.program.fit(Case(self.subject, example.sample).make())[0])
        self.failure = example, outcome
        return True

    def _outcome(self, example: Example) -> Exception | None:
        try:
            self.law._test(Case(self.subject, example.sample), *([example.program] if example.program else []))
        except (SampleRejected, NotApplicable) as reason:
            self.reasons[str(reason)] += isinstance(reason, NotApplicable)
            return reason
        except Exception as error:  # noqa: BLE001 - whatever the subclass raises here breaks the law
            return error
        self.held += 1
        return None
