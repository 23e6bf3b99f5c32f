"""`scatter` hands its backend a list of wrappers as they are. Gloo would read from address 0."""

import contextlib

import torch
import torch.distributed as dist

from dynamo_subclass_fix import TraceableTensor


class Int8Weight(TraceableTensor):
    codes: torch.Tensor
    scale: torch.Tensor

    def dense(self):
        return self.codes * self.scale


def main():
    weight, received = Int8Weight(torch.full((2, 2), 2, dtype=torch.int8), torch.tensor([0.5])), torch.empty(2, 2)

    class StandIn(torch.utils._python_dispatch.TorchDispatchMode):
        """It takes the backend's place, so that the process lives to tell."""

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace != "c10d":
                return operator(*args, **(kwargs or {}))
            assert type(args[1][0][0]) is torch.Tensor, "a backend was given a tensor without memory"
            received.copy_(args[1][0][0])
            raise InterruptedError

    with StandIn(), contextlib.suppress(InterruptedError):
        dist.ProcessGroup(0, 1).scatter([received], [[weight]], dist.ScatterOptions())
    assert torch.equal(received, torch.ones(2, 2))


if __name__ == "__main__":
    main()
