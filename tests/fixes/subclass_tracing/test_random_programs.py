"""The quick form of tools/fuzz.py."""

import hypothesis
import pytest
from random_programs import Meaningless, check, programs

import dynamo_subclass_fix
from harness import needs_torch


def search(count):
    @hypothesis.seed(0)
    @hypothesis.settings(
        max_examples=count,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(programs())
    def compiled_equals_eager(program):
        try:
            check(program)
        except Meaningless:
            hypothesis.reject()

    compiled_equals_eager()


def test_random_programs_behave_as_in_eager():
    search(100)


@needs_torch(2, 8, "stock runs subclasses eagerly, and so is seldom wrong")
def test_search_finds_the_faults_of_stock_torch():
    with dynamo_subclass_fix.disabled(), pytest.raises((AssertionError, RuntimeError)):
        search(100)
