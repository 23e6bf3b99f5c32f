"""Shards, trains, saves and loads on several ranks, and compares with one process. Run by test_distributed.py."""

import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close
from wrapper_classes import FORMATS, ByRows, by_rows, doubled, int8, nibbles

import dynamo_subclass_fix
from dynamo_subclass_fix.torch_api.tensors import leaves_of


def model_of(make, seed=0, rows=24):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(16, rows), nn.Tanh(), nn.Linear(rows, 16))
    return dynamo_subclass_fix.convert_weights(model, make)


def assert_same_fields(got, want):
    assert type(got) is type(want)
    assert_close(list(leaves_of(got)), list(leaves_of(want)), rtol=0, atol=0)
    assert_close(got.dense(), want.dense(), rtol=0, atol=0)


def trained(model, run, batch):
    optimiser = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=1e-2)
    for _ in range(2):
        run(batch).square().mean().backward()
        optimiser.step()
        optimiser.zero_grad()
    return run(BATCHES).detach()


def sharded(model, mesh, **options):
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh, **options)
    return model


def fully_sharded_training(mesh, folder):
    own = BATCHES.chunk(mesh.size())[mesh.get_rank()]
    for name, make in FORMATS.items():
        reference, model = model_of(make), sharded(model_of(make), mesh)
        shard = model[0].weight.to_local()
        assert (type(shard), len(shard)) == (type(reference[0].weight), 24 // mesh.size()), name
        assert_close(trained(model, model, own), trained(reference, reference, BATCHES))
    reference, model = model_of(by_rows), model_of(by_rows)
    for each in (reference, model):
        each[0].weight.requires_grad_()
    model[0].compile(backend="aot_eager")
    assert_close(trained(sharded(model, mesh), model, own), trained(reference, reference, BATCHES))
    model = sharded(model_of(by_rows), mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    assert_close(model(BATCHES), model_of(by_rows).bfloat16()(BATCHES.bfloat16()))


def distribution(mesh, folder):
    for make in FORMATS.values():
        for placement in (Shard(0), Replicate()):
            want, own = (model_of(make, seed)[0].weight.detach() for seed in (0, mesh.get_rank()))
            assert_same_fields(distribute_tensor(own, mesh, [placement]).full_tensor(), want)
    for rows, dim in ((24, 1), (4 * mesh.size() - 1, 0)):
        want = nibbles(torch.linspace(-0.2, 0.2, rows * 16).view(rows, 16))
        assert_same_fields(distribute_tensor(want, mesh, [Shard(dim)]).full_tensor(), want)


def tensor_parallelism(mesh, folder):
    for make in (by_rows, nibbles):
        model = parallelize_module(model_of(make), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        assert model[2].weight.to_local().shape == (16, 24 // mesh.size())
        assert type(model[2].weight.to_local()) is type(model_of(make)[2].weight)
        for run in (model, torch.compile(model, backend="aot_eager")):
            got, want = BATCHES.clone().requires_grad_(), BATCHES.clone().requires_grad_()
            losses = [each(x).square().sum() for each, x in ((run, got), (model_of(make), want))]
            assert_close(*losses)
            assert_close(*map(torch.autograd.grad, losses, (got, want)))


def checkpoints(mesh, folder):
    """Half of the ranks save, and all load. Then the other way round."""
    half = init_device_mesh("cpu", (2, mesh.size() // 2), mesh_dim_names=("copies", "shards"))["shards"]
    for name, make in FORMATS.items():
        for number, (saving, loading) in enumerate(((half, mesh), (mesh, half))):
            dcp.save(sharded(model_of(make), saving).state_dict(), checkpoint_id=folder / f"{name}{number}")
            with torch.device("meta"):
                model = model_of(make)
            sharded(model, loading).to_empty(device="cpu")
            state = model.state_dict()
            dcp.load(state, checkpoint_id=folder / f"{name}{number}")
            model.load_state_dict(state)
            assert_same_fields(state["0.weight"].full_tensor(), model_of(make)[0].weight.detach())
            if CAN_GATHER:
                assert_close(model(BATCHES), model_of(make)(BATCHES))


class Rescaling(ByRows):
    def assign(self, values):
        self.scale.copy_(by_rows(values).scale)
        super().assign(values)


def chunks_with_scales_of_their_own(mesh, folder):
    def rescaling(weight):
        return Rescaling(*leaves_of(by_rows(weight)))

    values = torch.linspace(-1, 3, 64).view(16, 4).t().contiguous()
    dense, written = (distribute_tensor(each, mesh, [Shard(1)]) for each in (values, rescaling(values / 2)))
    dcp.save({"dense": dense, "written": written.mul_(2)}, checkpoint_id=folder / "chunks")
    state = {name: rescaling(torch.ones(4, 16)) for name in ("dense", "written")}
    dcp.load(state, checkpoint_id=folder / "chunks")
    assert_close([each.dense() for each in state.values()], [values] * 2, rtol=0, atol=0.05)


def state_from_rank_0(mesh, folder):
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    for make in FORMATS.values():
        with torch.device("meta"):
            model = model_of(make)
        sharded(model, mesh).to_empty(device="cpu")
        set_model_state_dict(model, {} if mesh.get_rank() else model_of(make).state_dict(), options=options)
        assert_same_fields(model[0].weight.detach().full_tensor(), model_of(make)[0].weight.detach())
        assert_close(model[0].bias.full_tensor(), model_of(make)[0].bias)


def refusals(mesh, folder):
    for make in (lambda weight: int8(*weight.shape), lambda weight: doubled(*weight.shape)):
        with pytest.raises(NotImplementedError, match=r"\.shard_along\(0, "):
            sharded(model_of(make), mesh)
    with pytest.raises(NotImplementedError, match=r"Int8\.shard_along\(1, "):
        distribute_tensor(int8(8, 8), mesh, [Shard(1)])
    with pytest.raises(NotImplementedError, match="equal shares of its rows"):
        sharded(model_of(by_rows, rows=4 * mesh.size() - 1), mesh)(BATCHES)
    with pytest.raises(NotImplementedError, match="granularity of 2"):
        sharded(model_of(FORMATS["blocks"], rows=3 * mesh.size()), mesh)
    if CAN_GATHER:
        with pytest.raises(NotImplementedError, match="same weights"):
            sharded(model_of(FORMATS["nested"], seed=mesh.get_rank()), mesh)(BATCHES)


def lists_of_wrappers(mesh, folder):
    torch.manual_seed(0)
    parts, got = [int8() for _ in range(mesh.size())], torch.empty(3, 4)
    dist.scatter(got, parts if mesh.get_rank() == 0 else None)
    assert_close(got, parts[mesh.get_rank()].dense())
    with pytest.raises(TypeError, match="cannot write to a Int8"):
        dist.all_gather(parts, got)


BATCHES = torch.linspace(-1, 1, 128).view(8, 16).sin()
#: Whether FSDP2 runs on a CPU.
CAN_GATHER = hasattr(torch.cpu.Stream, "record_event")
CHECKS = [distribution, tensor_parallelism, checkpoints, refusals, lists_of_wrappers]
CHECKS += [chunks_with_scales_of_their_own, state_from_rank_0]
CHECKS += [fully_sharded_training] if CAN_GATHER else []


def work(rank, ranks, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=ranks)
    for check in CHECKS:
        check(init_device_mesh("cpu", (ranks,)), Path(folder))
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    ranks = int(sys.argv[2])
    torch.multiprocessing.start_processes(work, (ranks, sys.argv[1]), ranks, start_method="fork")
