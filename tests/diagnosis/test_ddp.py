import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dynamo_subclass_fix import watch
from harness import Compiler, needs_torch

pytestmark = needs_torch(2, 4, "cannot be watched")
X = torch.ones(2, 512)


@pytest.fixture(autouse=True)
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(512, 512) for _ in range(3)))

    def forward(self, x):
        return self.layers(x)


@pytest.mark.parametrize("optimize", [True, False])
def test_splits_are_shown_as_such_and_not_as_breaks(optimize):
    compiler = Compiler("eager")
    with torch._dynamo.config.patch(optimize_ddp=optimize), watch() as report:
        DistributedDataParallel(compiler(Layers()), bucket_cap_mb=1)(X)
    assert report.one_graph
    assert len(compiler.graphs) == (3 if optimize else 1)
    assert [(split.pieces, split.bucket_cap_bytes) for split in report.ddp_splits] == [(3, 2**20)] * optimize
    assert ("DDP cuts it into 3 pieces" in report.verdict) == optimize


def test_a_compiled_ddp_wrapper_is_told_to_change_the_order():
    with watch() as report, pytest.raises(torch._dynamo.exc.Unsupported):
        Compiler("eager")(DistributedDataParallel(Layers()))(X)
    (found,) = report.breaks
    assert "DistributedDataParallel(torch.compile(model))" in found.advice, found.message
    assert found.file == __file__


def test_a_break_inside_the_wrapped_model_is_not_blamed_on_ddp():
    class Breaks(Layers):
        def forward(self, x):
            return self.layers(x) if x.sum() > 0 else x

    with watch() as report:
        Compiler("eager", fullgraph=False)(DistributedDataParallel(Breaks()))(X)
    assert [found.cause for found in report.breaks if found.library is None] == ["tensor-branch"]
    assert {found.cause for found in report.breaks} <= {"tensor-branch", "ddp-wrapper"}, str(report)
