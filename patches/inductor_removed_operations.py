"""Torch 2.7's Inductor fails on the backward pass of a quantised convolution with a folded batch norm."""

import copy

import torch
from torch.ao.quantization import get_default_qat_qconfig_mapping
from torch.ao.quantization.quantize_fx import prepare_qat_fx

import dynamo_subclass_fix  # noqa: F401


def main():
    layers, x = (
        torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1, bias=False), torch.nn.BatchNorm2d(4)),
        torch.randn(4, 3, 4, 4),
    )
    eager, model = (prepare_qat_fx(copy.deepcopy(layers), get_default_qat_qconfig_mapping("x86"), (x,)) for _ in "ab")
    weights = torch.randn(4, 4, 4, 4)
    for run in (eager, torch.compile(model, fullgraph=True)):
        (run(x) * weights).sum().backward()
    got, want = ([parameter.grad for parameter in module.parameters()] for module in (model, eager))
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)


if __name__ == "__main__":
    main()
