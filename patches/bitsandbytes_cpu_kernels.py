"""On a CPU, bitsandbytes dequantises the whole of a 4-bit weight to multiply it by a few tokens."""

import bitsandbytes as bnb
import torch

import dynamo_subclass_fix  # noqa: F401


def main():
    packed, state = bnb.functional.quantize_4bit(torch.randn(128, 64), quant_type="nf4")
    x = torch.randn(2, 64)
    multiply = torch.compile(lambda: bnb.matmul_4bit(x, packed.t(), state), fullgraph=True)
    torch.testing.assert_close(multiply(), bnb.matmul_4bit(x, packed.t(), state))

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        multiply()
    called = [event.name for event in profile.events()]
    assert "bitsandbytes::dequantize_4bit" not in called, "compiled code dequantises a whole weight for one token"


if __name__ == "__main__":
    main()
