"""Run under torchrun: two ranks, each with half of a batch, must end where one process does with all of it."""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import dynamo_subclass_fix  # noqa: F401


class Scaled(nn.Parameter):
    def __new__(cls, data, requires_grad=True, scale=1.0):
        self = super().__new__(cls, data, requires_grad)
        self.scale = scale
        return self

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if func is F.linear:
                return func(args[0], args[1] * args[1].scale, *args[2:])
            return func(*args, **(kwargs or {}))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(512, 512), nn.Linear(512, 512), nn.Linear(512, 4)

    def forward(self, x):
        return self.head(self.second(self.first(x).tanh()).tanh())


def make_model(trainable=True):
    torch.manual_seed(0)
    model = Network()
    for layer in (model.first, model.second):
        layer.weight = Scaled(layer.weight.data, trainable, scale=2.0)
    return model


def train(forward, parameters, rows):
    optimiser = torch.optim.SGD([p for p in parameters if p.requires_grad], lr=0.01)
    for step in range(3):
        batch = torch.randn(8, 512, generator=torch.Generator().manual_seed(step))
        forward(batch[rows]).square().mean().backward()
        optimiser.step()
        optimiser.zero_grad()
    with torch.no_grad():
        return forward(torch.ones(4, 512))


def compiled(model, fullgraph=True):
    return torch.compile(model, backend="aot_eager", fullgraph=fullgraph)


def ddp_outside(model):
    return nn.parallel.DistributedDataParallel(compiled(model))


def ddp_inside_with_small_buckets(model):
    return compiled(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1), fullgraph=False)


def fsdp_around_frozen_weights(model):
    """FSDP replaces the parameters that it shards by its own kind, so the subclass weights stay whole."""
    from torch.distributed.fsdp import FullyShardedDataParallel

    whole = [p for p in model.parameters() if isinstance(p, Scaled)]
    sharded = FullyShardedDataParallel(model, ignored_states=whole, use_orig_params=True, device_id=torch.device("cpu"))
    return compiled(sharded, fullgraph=False)


def main(names):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    for name in names:
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        alone, model = (make_model(trainable="frozen" not in name) for _ in range(2))
        want = train(alone, alone.parameters(), slice(None))
        parallel = globals()[name](model)
        got = train(parallel, parallel.parameters(), slice(rank * 4, rank * 4 + 4))
        torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
        sys.stdout.write(f"{name} matches\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1:])
