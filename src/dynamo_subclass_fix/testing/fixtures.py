"""pytest fixtures. Import the one you need into `conftest.py`, or list this module in `pytest_plugins`."""

from __future__ import annotations

import os
from collections.abc import Iterator

import pytest

from dynamo_subclass_fix.diagnosis import Report, watch

__all__ = ["one_graph"]


@pytest.fixture
def one_graph(request: pytest.FixtureRequest) -> Iterator[Report]:
    """Fails the test unless it compiles exactly one graph, with no break, eager fallback or recompilation."""
    test, run_test = request.node, request.node.runtest
    # A test that asks for the fixture with `getfixturevalue` has begun already.
    has_begun = os.environ.get("PYTEST_CURRENT_TEST", "").endswith("(call)")

    def check() -> None:
        if not report.one_graph:
            pytest.fail(f"expected one graph and no recompilation. {report}", pytrace=False)

    # A check in teardown would count as an error beside a passed test, and would add noise to one that had failed.
    def run_and_check() -> None:
        __tracebackhide__ = True
        run_test()
        check()

    with watch() as report, pytest.MonkeyPatch.context() as patch:
        patch.setattr(test, "runtest", run_and_check)
        yield report
    if has_begun:
        check()
