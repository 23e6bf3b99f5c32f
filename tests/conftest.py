import gc
import os

import pytest
import torch
import torch._dynamo
from torch._subclasses import FakeTensorMode

import dynamo_subclass_fix  # noqa: F401
from harness import renew_aot_eager

pytest.register_assert_rewrite("output_fixtures")

# bitsandbytes 0.50 asks the Hugging Face hub for a kernel when it is imported.
os.environ.setdefault("HF_HUB_OFFLINE", "1")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption(
        "--backend", default="aot_eager", help="the backend for the programs in tests/fixes/subclass_tracing"
    )


def pytest_sessionstart():
    # Without a GPU, torch keeps a stand-in for CUDA in the first thread that fakes tensors, and crashes once that ends.
    with FakeTensorMode():
        pass


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        slow = [item for item in items if item.get_closest_marker("slow")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_collection_finish():
    gc.freeze()  # Collections would otherwise walk every imported library, again and again.


def pytest_unconfigure():
    gc.unfreeze()


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch._dynamo.reset()
    renew_aot_eager()
    torch._dynamo.utils.counters.clear()
