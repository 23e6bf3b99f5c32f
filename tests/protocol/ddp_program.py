"""Trains on two processes, with and without the patches. Run by test_distributed.py."""

import contextlib
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from wrapper_classes import doubled, int8

import dynamo_subclass_fix


def model_for(frozen_seed, trained_seed, wrap=lambda weight: weight):
    model = nn.Sequential(nn.Linear(4, 3, bias=False), nn.Linear(3, 2, bias=False))
    torch.manual_seed(frozen_seed)
    model[0].weight = nn.Parameter(wrap(int8()), requires_grad=False)
    model.register_buffer("table", wrap(int8().double()))
    torch.manual_seed(trained_seed)
    model[1].weight = nn.Parameter(wrap(doubled(2, 3)))
    return model


def trained(model, run, batch):
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-3)
    for _ in range(3):
        run(batch).square().mean().backward()
        optimiser.step()
        optimiser.zero_grad()
    return [weight * 1 for weight in model.state_dict().values()]


def work(rank, rendezvous):
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    batches = torch.linspace(-1, 1, 16).view(2, 2, 4)
    reference = model_for(0, 0, lambda weight: weight.dense())
    expected = trained(reference, reference, batches)
    # Without the patch, read-only weights must be alike from the start.
    for patches, frozen_seed in ((contextlib.nullcontext(), rank), (dynamo_subclass_fix.disabled(), 0)):
        with patches:
            model = model_for(frozen_seed, rank)
            run = torch.compile(nn.parallel.DistributedDataParallel(model), backend="aot_eager")
            assert_close(trained(model, run, batches[rank]), expected)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.start_processes(work, (sys.argv[1],), nprocs=2, start_method="fork")
