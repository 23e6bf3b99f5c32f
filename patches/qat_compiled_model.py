"""prepare_qat_fx fails on a model that has been through torch.compile."""

import torch
from torch import nn
from torch.ao.quantization import FakeQuantize, get_default_qat_qconfig_mapping
from torch.ao.quantization.quantize_fx import prepare_qat_fx

import dynamo_subclass_fix  # noqa: F401


def main():
    x = torch.randn(2, 3)
    compiled = torch.compile(nn.Sequential(nn.Linear(3, 4)), backend="aot_eager")
    prepared = prepare_qat_fx(compiled, get_default_qat_qconfig_mapping("x86"), (x,))
    assert isinstance(prepared.get_submodule("0").weight_fake_quant, FakeQuantize)
    assert prepared(x).shape == (2, 4)


if __name__ == "__main__":
    main()
