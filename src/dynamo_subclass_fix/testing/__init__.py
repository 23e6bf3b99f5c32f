"""Laws that any tensor subclass should keep, and the means to test them. Needs the `testing` extra."""

from __future__ import annotations

import contextlib
import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dynamo_subclass_fix.testing.graphs import assert_graph, captured_graph
    from dynamo_subclass_fix.testing.law import LawViolation
    from dynamo_subclass_fix.testing.laws import LAWS
    from dynamo_subclass_fix.testing.pytest_laws import law_tests
    from dynamo_subclass_fix.testing.subject import FactoryError, limits

__all__ = ["LAWS", "FactoryError", "LawViolation", "assert_graph", "captured_graph", "law_tests", "limits"]

# Loaded on use, so that each part needs only its own dependency.
_HOMES = {
    "LAWS": "laws",
    "FactoryError": "subject",
    "LawViolation": "law",
    "assert_graph": "graphs",
    "captured_graph": "graphs",
    "law_tests": "pytest_laws",
    "limits": "subject",
}
_EXTRA_PACKAGES = ("expecttest", "hypothesis", "pytest")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    except ModuleNotFoundError as error:
        if error.name not in _EXTRA_PACKAGES:
            raise
        message = f"{error.name} is missing; install it with `pip install {error.name}`"
        raise ModuleNotFoundError(message, name=error.name) from None


def __dir__() -> list[str]:
    # help() reads each name listed here, so one whose dependency is missing is left out. Using it says why.
    names = set(globals())
    for name in __all__:
        with contextlib.suppress(ImportError, RuntimeError):
            __getattr__(name)
            names.add(name)
    return sorted(names)
