"""A DoRA layer clears its cache and, on a CPU, replaces its 4-bit weight, neither of which a checkpoint allows."""

import bitsandbytes as bnb
import peft
import torch
from torch.utils.checkpoint import checkpoint

import dynamo_subclass_fix  # noqa: F401


def main():
    layers = torch.nn.Sequential(bnb.nn.Linear4bit(64, 64, quant_type="nf4")).to("cpu")
    layers.is_loaded_in_4bit = True
    model = peft.get_peft_model(layers, peft.LoraConfig(r=2, target_modules=["0"], use_dora=True))

    def forward(x):
        return checkpoint(layers, x, use_reentrant=False)

    x = torch.randn(2, 64)
    torch.testing.assert_close(torch.compile(forward, backend="aot_eager", fullgraph=True)(x), model(x))


if __name__ == "__main__":
    main()
