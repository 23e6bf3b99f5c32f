import pytest
import torch
from output_fixtures import same_output, transcript  # noqa: F401 - fixtures for several patches

from harness import Compiler, assert_same


@pytest.fixture
def same_as_eager(request):
    """Run `case(compile)` eagerly and compiled, compare what it returns, and count the graphs.

    `graphs=None` allows graph breaks; a number demands that many graphs and no break.
    """

    def check(case, graphs=1, backend=None):
        torch.manual_seed(0)
        want = case(lambda program, **settings: program)
        torch.manual_seed(0)
        compiler = Compiler(backend or request.config.getoption("--backend"), fullgraph=graphs is not None)
        assert_same(case(compiler), want)
        if graphs is not None:
            assert len(compiler.graphs) == graphs
        return compiler.graphs

    return check


@pytest.fixture
def same_result(same_as_eager):
    """Call `program` on what the factories make. Compare the result, and the arguments afterwards."""

    def check(program, *factories, graphs=1, calls=1, backend=None, **settings):
        def case(compile):
            arguments, compiled = [make() for make in factories], compile(program, **settings)
            return [compiled(*arguments) for _ in range(calls)], arguments

        return same_as_eager(case, graphs, backend)

    return check


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the comparisons with eager that the support table counts: those that any installation can run."""
    for item in items:
        is_comparison = "same_as_eager" in getattr(item, "fixturenames", ()) and not item.get_closest_marker("inductor")
        if is_comparison and item.path.name != "test_libraries.py":
            item.add_marker("program")
