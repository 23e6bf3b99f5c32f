"""The laws as a pytest test."""

from __future__ import annotations

import unittest
from collections.abc import Callable, Mapping

import pytest

from dynamo_subclass_fix.testing.law import Law
from dynamo_subclass_fix.testing.laws import LAWS
from dynamo_subclass_fix.testing.subject import Factory, limits


def law_tests(
    factory: Factory,
    *,
    shapes: object = None,
    dtypes: object = None,
    expected_failures: Mapping[str, str] | None = None,
    backend: str = "aot_eager",
    examples: int | None = None,
    seed: int = 0,
) -> Callable[..., None]:
    """A test with one id for each law. Assign it to a name that starts with `test_`.

    `shapes` and `dtypes` are as for `limits`. `expected_failures` maps the laws that are known to fail to the reason.
    """
    if not callable(factory):
        raise TypeError(f"the factory must be a function from a tensor to an instance, not {factory!r}")
    limited, excused = limits(shapes=shapes, dtypes=dtypes)(factory), dict(expected_failures or {})
    names = [law.name for law in LAWS]
    for name in excused:
        if name not in names:
            raise ValueError(f"no law is named {name!r}; the laws are {', '.join(names)}")

    def marks(law: Law) -> list[pytest.MarkDecorator]:
        return [pytest.mark.xfail(reason=excused[law.name], strict=True)] if law.name in excused else []

    @pytest.mark.parametrize("law", [pytest.param(law, id=law.name, marks=marks(law)) for law in LAWS])
    def test(law: Law) -> None:
        __tracebackhide__ = True
        try:
            law.check(limited, backend=backend, examples=examples, seed=seed)
        except unittest.SkipTest as reason:
            pytest.skip(f"{law.name}: {reason}")

    return test
