"""Dynamo marks a compiled weight, and peft's way of rebuilding one passes the mark to its constructor."""

import bitsandbytes as bnb
import torch

import dynamo_subclass_fix  # noqa: F401


def main():
    weight = bnb.nn.Params4bit(torch.randn(64, 64), quant_type="nf4")
    torch._dynamo.mark_static_address(weight, guard=False)  # As compiling does to each parameter that it traces.
    rebuilt = bnb.nn.Params4bit(weight.data, requires_grad=False, **vars(weight))
    assert rebuilt.quant_type == "nf4"


if __name__ == "__main__":
    main()
