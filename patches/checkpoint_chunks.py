"""A checkpoint's chunks are copied into slices of a wrapper, which all share its one scale."""

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem

from dynamo_subclass_fix import TraceableTensor


class Int8Weight(TraceableTensor):
    codes: torch.Tensor
    scale: torch.Tensor

    def dense(self):
        return self.codes * self.scale

    def assign(self, values):
        self.scale.copy_(values.abs().max() / 100)
        self.codes.copy_((values / self.scale).round())


Int8Weight.shard_along(0, {"codes": 0})


def main():
    weight, saved = Int8Weight(torch.zeros(2, 2, dtype=torch.int8), torch.ones(())), torch.tensor([[1.0, 2], [3, 4]])
    planner, index = DefaultLoadPlanner(), MetadataIndex("weight")
    planner.set_up_planner({"weight": weight})
    for row in range(2):  # as a storage reader does
        item = ReadItem(LoadItemType.TENSOR, index, torch.Size([row, 0]), index, torch.Size([0, 0]), torch.Size([1, 2]))
        planner.commit_tensor(item, planner.resolve_tensor(item).detach().copy_(saved[row : row + 1]))
    assert torch.allclose(weight.dense(), saved, atol=0.05), "a later chunk has overwritten the scale of an earlier one"


if __name__ == "__main__":
    main()
