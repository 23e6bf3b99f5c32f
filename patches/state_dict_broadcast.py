"""Rank 0 announces a wrapper as a dense tensor and then sends its fields, so the other ranks hang or abort."""

import sys
import types
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict

from dynamo_subclass_fix import TraceableTensor


class Int8Weight(TraceableTensor):
    codes: torch.Tensor
    scale: torch.Tensor

    def dense(self):
        return self.codes * self.scale


def main():
    weight = Int8Weight(torch.ones(2, 2, dtype=torch.int8), torch.tensor(0.5))
    local = {"weight": torch.empty_like(weight)}
    refuse = mock.Mock(side_effect=AssertionError("the other ranks wait for a dense tensor"))
    as_rank_0 = mock.patch.multiple(dist, get_rank=lambda: 0, broadcast_object_list=mock.DEFAULT, broadcast=refuse)
    importable = mock.patch.dict(sys.modules, {__name__: types.SimpleNamespace(Int8Weight=Int8Weight)})
    with as_rank_0, importable:
        cpu = torch.device("cpu")
        state_dict._broadcast_state_dict({"weight": weight}, local, device=cpu, pg=mock.Mock(_device_types=[cpu]))
    assert torch.equal(local["weight"].dense(), weight.dense())


if __name__ == "__main__":
    main()
