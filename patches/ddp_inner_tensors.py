"""DDP starts with a broadcast, which must give this rank the frozen weight that rank 0 has."""

import torch
import torch.distributed as dist

from dynamo_subclass_fix import TraceableTensor


class Int8Weight(TraceableTensor):
    codes: torch.Tensor
    scale: torch.Tensor

    def dense(self):
        return self.codes * self.scale


class RankZeroSendsOnes(dist.ProcessGroup):
    def broadcast(self, tensors, options):
        for tensor in tensors:
            tensor.fill_(1)
        done = torch.futures.Future()
        done.set_result(tensors)
        return torch._C._distributed_c10d._create_work_from_future(done)


def main():
    weight = Int8Weight(torch.full((2, 2), 5, dtype=torch.int8), torch.tensor([0.5]))
    dist._broadcast_coalesced(RankZeroSendsOnes(1, 2), [weight, torch.zeros(2)], 2**20, 0)
    assert torch.equal(weight.dense(), torch.ones(2, 2))


if __name__ == "__main__":
    main()
