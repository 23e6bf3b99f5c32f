import pytest

from harness import needs_torch

pytestmark = needs_torch(2, 4, "cannot be watched")

SUITE = """
import torch
from dynamo_subclass_fix.testing.fixtures import one_graph

def run(program, *sizes):
    compiled = torch.compile(program, backend="eager")
    for size in sizes:
        compiled(torch.ones(size))

def test_whole(one_graph):
    run(lambda x: x + 1, 3, 3)
    assert one_graph.graphs == 1

def test_break(one_graph):
    run(lambda x: x + x.tolist()[0], 3)

def test_recompilation(one_graph):
    run(lambda x: x + 1, 3, 4)

def test_nothing(one_graph):
    pass

def test_own_failure(one_graph):
    raise KeyError("its own")

def test_late_request(request):
    request.getfixturevalue("one_graph")
    run(lambda x: x + 1, 3, 4)
"""


class Failures(dict):
    def pytest_runtest_logreport(self, report):
        if report.failed:
            self[report.location[2], report.when] = report.longreprtext

    __hash__ = object.__hash__


def test_the_fixture_fails_exactly_the_tests_that_are_not_one_graph(tmp_path, monkeypatch):
    (tmp_path / "test_suite.py").write_text(SUITE)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_CURRENT_TEST", "")  # The inner run removes it.
    failures = Failures()
    options = ["--import-mode=importlib", "--capture=no", "-p", "no:cacheprovider", "-p", "no:faulthandler"]
    pytest.main([str(tmp_path), *options], plugins=[failures])
    expected = {
        ("test_break", "call"): "`tolist()` copies",
        ("test_recompilation", "call"): "size mismatch",
        ("test_nothing", "call"): "Nothing was compiled",
        ("test_own_failure", "call"): "its own",
        ("test_late_request", "teardown"): "1 recompilation",
    }
    assert failures.keys() == expected.keys()
    for test, phrase in expected.items():
        assert phrase in failures[test]
