"""Laws that any tensor subclass should keep, and the means to test them. Needs the `testing` extra."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dynamo_subclass_fix.lazy_names import provide_lazily

if TYPE_CHECKING:
    from dynamo_subclass_fix.testing.graphs import assert_graph, captured_graph
    from dynamo_subclass_fix.testing.law import LawViolation
    from dynamo_subclass_fix.testing.laws import LAWS
    from dynamo_subclass_fix.testing.pytest_laws import law_tests
    from dynamo_subclass_fix.testing.subject import FactoryError, limits

__all__ = ["LAWS", "FactoryError", "LawViolation", "assert_graph", "captured_graph", "law_tests", "limits"]

provide_lazily(
    __name__,
    {
        "LAWS": "laws",
        "FactoryError": "subject",
        "LawViolation": "law",
        "assert_graph": "graphs",
        "captured_graph": "graphs",
        "law_tests": "pytest_laws",
        "limits": "subject",
    },
)
