"""A 4-bit layer stores its compute dtype during its first call, so the second call is compiled again."""

import bitsandbytes as bnb
import torch

import dynamo_subclass_fix  # noqa: F401


def main():
    layer = bnb.nn.Linear4bit(64, 64, quant_type="nf4").to("cpu")
    compiled = torch.compile(lambda x: layer(x), backend="eager", fullgraph=True)
    compiled(torch.randn(2, 64))
    with torch._dynamo.config.patch(error_on_recompile=True):
        compiled(torch.randn(2, 64))
    assert layer.compute_dtype == torch.float32


if __name__ == "__main__":
    main()
