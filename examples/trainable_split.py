"""A trainable weight kept as two bfloat16 halves: the high one can be served alone, the low one keeps small updates."""

import torch
from torch import nn

from dynamo_subclass_fix import TraceableTensor


class SplitWeight(TraceableTensor):
    high: torch.Tensor
    low: torch.Tensor

    def dense(self):
        return self.high.float() + self.low.float()

    def assign(self, values):  # Every write comes here, so an optimiser can train it.
        self.high.copy_(values)
        self.low.copy_(values - self.high.float())


aten = torch.ops.aten
SplitWeight.apply_to_inner(aten.t, aten.transpose, aten.slice, aten.select)


def split(weight):
    high = weight.detach().to(torch.bfloat16, copy=True)
    return SplitWeight(high, (weight.detach() - high).bfloat16())


def main():
    layer, x = nn.Linear(16, 4), torch.randn(64, 16)
    target = x @ torch.randn(16, 4)
    layer.weight = nn.Parameter(split(layer.weight))
    optimiser = torch.optim.Adam(layer.parameters(), lr=0.1)
    loss_of = torch.compile(lambda: nn.functional.mse_loss(layer(x), target), fullgraph=True, backend="aot_eager")
    for step in range(61):
        loss = loss_of()
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        if step % 20 == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    print(layer.weight)


if __name__ == "__main__":
    main()
