"""A model fresh from prepare_qat_fx crashes under torch.compile, or is refused under fullgraph=True."""

import copy

import torch
from torch import nn
from torch.ao.quantization import get_default_qat_qconfig_mapping
from torch.ao.quantization.quantize_fx import prepare_qat_fx

import dynamo_subclass_fix  # noqa: F401


def main():
    x = torch.randn(2, 3, 4, 4)
    layers = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4))
    eager, model = (prepare_qat_fx(copy.deepcopy(layers), get_default_qat_qconfig_mapping("x86"), (x,)) for _ in "ab")
    for run in (eager, torch.compile(model, backend="aot_eager", fullgraph=True)):
        run(x).square().sum().backward()
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in eager.parameters()])


if __name__ == "__main__":
    main()
