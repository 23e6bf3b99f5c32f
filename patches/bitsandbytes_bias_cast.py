"""A 4-bit layer casts its bias by assigning to `.data`, which a graph cannot do to its input."""

import bitsandbytes as bnb
import torch

import dynamo_subclass_fix  # noqa: F401


def main():
    layer = bnb.nn.Linear4bit(64, 64, compute_dtype=torch.bfloat16, quant_type="nf4").to("cpu")
    x = torch.randn(2, 64, dtype=torch.bfloat16)
    result = torch.compile(lambda x: layer(x), backend="aot_eager", fullgraph=True)(x)
    assert layer.bias.dtype == torch.bfloat16
    torch.testing.assert_close(result, layer(x))


if __name__ == "__main__":
    main()
