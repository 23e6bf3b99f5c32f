"""On a CPU, Inductor calls bitsandbytes' slow 4-bit kernel instead of generating a loop of its own."""

import bitsandbytes.functional as F
import torch

import dynamo_subclass_fix  # noqa: F401


def main():
    packed, state = F.quantize_4bit(torch.randn(64, 64), quant_type="nf4")
    dequantise = torch.compile(lambda: F.dequantize_4bit(packed, state), fullgraph=True)
    assert torch.equal(dequantise(), F.dequantize_4bit(packed, state))

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        dequantise()
    called = [event.name for event in profile.events()]
    assert "bitsandbytes::dequantize_4bit" not in called, "compiled code is slow in bitsandbytes::dequantize_4bit"


if __name__ == "__main__":
    main()
