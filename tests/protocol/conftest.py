import contextlib

import pytest

import dynamo_subclass_fix
from dynamo_subclass_fix.torch_api.release import RELEASE

collect_ignore_glob = ["*"] if RELEASE < (2, 4) else []


@pytest.fixture(params=["patched", "stock"])
def patches_on_and_off(request):
    with dynamo_subclass_fix.disabled() if request.param == "stock" else contextlib.nullcontext():
        yield
