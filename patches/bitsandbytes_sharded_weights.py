"""FSDP gathers a 4-bit weight into a plain parameter, which the layer replaces by a new `Params4bit` at each call."""

import bitsandbytes as bnb
import torch
from torch.utils.checkpoint import checkpoint

import dynamo_subclass_fix  # noqa: F401


def main():
    layer = bnb.nn.Linear4bit(64, 64, compute_dtype=torch.float32, quant_type="nf4")
    x = torch.randn(2, 64)
    expected, packed = layer.to("cpu")(x), layer.weight.data
    compiled = torch.compile(lambda x: checkpoint(layer, x, use_reentrant=False), backend="eager")
    layer.weight = torch.nn.Parameter(packed, requires_grad=False)
    layer._is_fsdp_managed_module = layer._fsdp_use_orig_params = True
    torch._dynamo.utils.counters.clear()
    assert torch.allclose(compiled(x), expected)
    assert not torch._dynamo.utils.counters["graph_break"], "a graph break where a 4-bit layer restores its weight"


if __name__ == "__main__":
    main()
