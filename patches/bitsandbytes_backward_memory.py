"""Compiled, a 4-bit layer keeps its dequantised weight for the backward pass. Eager dequantises it again."""

import bitsandbytes as bnb
import torch

import dynamo_subclass_fix  # noqa: F401


def main():
    layer = bnb.nn.Linear4bit(64, 64, bias=False, quant_type="nf4").to("cpu")
    # From torch 2.14, the fault shows only where backward needs the layer's result.
    compiled = torch.compile(lambda x: layer(x).sin(), backend="aot_eager", fullgraph=True)
    x, saved = torch.randn(2, 64, requires_grad=True), []
    compiled(x)

    def measure(tensor):
        saved.append(tensor.numel() * tensor.element_size())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(measure, lambda tensor: tensor):
        compiled(x)
    symptom = "a compiled step needs more memory than an eager one, as it keeps the dequantised weights"
    assert sum(saved) < 64 * 64, f"{symptom}: {sum(saved)} bytes"


if __name__ == "__main__":
    main()
