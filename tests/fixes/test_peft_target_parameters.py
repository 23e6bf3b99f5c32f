import pytest
import torch
from torch.utils.checkpoint import checkpoint

peft = pytest.importorskip("peft", minversion="0.22")


class Experts(torch.nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.up, self.down = (torch.nn.Parameter(torch.randn(2, 4, 4)) for _ in range(2))
        self.breaks = breaks

    def forward(self, x):
        hidden = x @ self.up
        if self.breaks:
            torch._dynamo.graph_break()
        return hidden @ self.down


def adapted(adapters=("default",), **settings):
    layers = torch.nn.Sequential(Experts(**settings))
    config = {"r": 2, "target_modules": [], "target_parameters": ["0.up", "0.down"], "init_lora_weights": False}
    model = peft.get_peft_model(layers, peft.LoraConfig(**config))
    for name in adapters[1:]:
        model.add_adapter(name, peft.LoraConfig(**config))
    model.base_model.set_adapter(list(adapters))
    return model, layers


@pytest.mark.parametrize("adapters", [("default",), ("default", "second")])
@pytest.mark.parametrize("breaks", [False, True])
def test_only_the_call_sees_the_adapted_parameters(same_as_eager, adapters, breaks):
    def case(compile):
        model, layers = adapted(adapters, breaks=breaks)
        bare = layers[0].get_base_layer()
        result, outside = compile(lambda x: (checkpoint(layers, x, use_reentrant=False), bare.up * 1))(torch.ones(3, 4))
        result.square().sum().backward()
        return result, outside, {name: each.grad for name, each in sorted(model.named_parameters())}

    same_as_eager(case, graphs=None if breaks else 1)


def test_disabled_adapters_are_noticed(same_as_eager):
    def case(compile):
        model, layers = adapted()
        run, x = compile(lambda x: layers(x)), torch.randn(3, 4)
        first = run(x)
        with model.disable_adapter():
            return first, run(x)

    same_as_eager(case, graphs=2)
