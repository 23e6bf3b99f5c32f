"""bitsandbytes before 0.46 passes raw pointers through ctypes. This is the one such kernel that it has for CPUs."""

import bitsandbytes as bnb
import torch

import dynamo_subclass_fix  # noqa: F401


def main():
    codes, state = bnb.functional.quantize_blockwise(torch.randn(512), blocksize=256)

    def restore(codes):
        return bnb.functional.dequantize_blockwise(codes, state) * 2

    torch.testing.assert_close(torch.compile(restore, backend="aot_eager", fullgraph=True)(codes), restore(codes))


if __name__ == "__main__":
    main()
