"""Each block passes its own number to the cache, so blocks that are compiled one by one share no graph."""

import torch
from transformers import DynamicCache

import dynamo_subclass_fix  # noqa: F401


class Params4bit(torch.nn.Parameter):
    """It stands in for that of bitsandbytes."""


class Block(torch.nn.Module):
    def __init__(self, layer_idx):
        super().__init__()
        self.layer_idx, self.weight = layer_idx, Params4bit(torch.ones(2), requires_grad=False)

    def forward(self, x, cache):
        return cache.update(x * self.weight.t(), x, self.layer_idx)


def main():
    cache = DynamicCache()
    with torch._dynamo.config.patch(error_on_recompile=True):
        for index in range(3):
            torch.compile(Block(index), backend="eager", fullgraph=True)(torch.ones(1, 1, 2, 2), cache)
    assert cache.get_seq_length(2) == 2


if __name__ == "__main__":
    main()
