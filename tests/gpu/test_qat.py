import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.quantization.quantize_fx import prepare_qat_fx

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("version", [1, 0], ids=["fused", "unfused"])
def test_fresh_model_trains(same_as_eager, version, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    def case(compile):
        model = nn.Sequential(nn.Conv2d(3, 4, 1, bias=False), nn.BatchNorm2d(4), nn.Sigmoid()).train()
        mapping = quantization.get_default_qat_qconfig_mapping("x86", version)
        model = prepare_qat_fx(model, mapping, (torch.randn(4, 3, 4, 4),)).cuda()
        compiled, optimizer = compile(model), torch.optim.SGD(model.parameters(), lr=0.01)

        def step():
            optimizer.zero_grad()
            result = compiled(torch.randn(4, 3, 4, 4, device="cuda") * 3)
            (result * torch.randn_like(result)).sum().backward()
            optimizer.step()
            return result, dict(model.state_dict())

        return step

    same_as_eager(case)
