"""On some CPUs, a 4-bit layer's first evaluation changes the shape of its weight, so the second needs a new graph."""

import bitsandbytes as bnb
import torch

import dynamo_subclass_fix  # noqa: F401


def main():
    layer = bnb.nn.Linear4bit(64, 64, bias=False, quant_type="nf4").to("cpu").eval()
    layer.support_avx512bf16_for_cpu = True
    x = torch.randn(2, 64)
    compiled = torch.compile(lambda x: layer(x), backend="aot_eager", fullgraph=True)
    compiled(x)
    with torch._dynamo.config.patch(error_on_recompile=True):
        result = compiled(x)
    assert layer.weight.shape == (64, 32)
    torch.testing.assert_close(result, layer(x))


if __name__ == "__main__":
    main()
