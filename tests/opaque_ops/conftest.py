import copy

import pytest

import dynamo_subclass_fix
from dynamo_subclass_fix.torch_api.release import RELEASE
from harness import Compiler, assert_same

collect_ignore_glob = ["test_*.py"] if RELEASE < (2, 1) else []


@pytest.fixture(scope="module")
def patches_off():
    with dynamo_subclass_fix.disabled():
        yield


@pytest.fixture
def backend(request):
    return getattr(request, "param", None) or request.config.getoption("--backend")


@pytest.fixture
def same_as_eager(backend):
    """Run a program both ways on copies of the arguments; compare the results and the arguments afterwards."""

    def check(program, *args, **settings):
        compiler = Compiler(backend)
        ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
        assert_same((compiler(program, **settings)(*ours), ours), (program(*theirs), theirs))
        assert len(compiler.graphs) == 1

    return check
