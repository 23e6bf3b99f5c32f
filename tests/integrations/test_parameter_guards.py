import pytest
import torch

from harness import Compiler, assert_same, needs_torch


class Packed(torch.nn.Parameter):
    pass


@needs_torch(2, 5, "modules are not guarded")
@pytest.mark.parametrize(
    "make",
    [torch.nn.Parameter, Packed, torch.clone, lambda data: (data,)],
    ids=["parameter", "subclass", "tensor", "tuple"],
)
def test_changed_attribute_is_noticed(make):
    def weight_of(layer):
        return layer.weight[0] if isinstance(layer.weight, tuple) else layer.weight

    layer, x = torch.nn.Module(), torch.zeros(2)
    layer.weight = make(torch.ones(2))
    weight_of(layer).mode = "add"

    def program(layer, x):
        return x + 1 if weight_of(layer).mode == "add" else x - 1

    compiler = Compiler("eager")
    compiled = compiler(program)
    for mode in ("add", "add", "add", "subtract", "add"):
        weight_of(layer).mode = mode
        assert_same(compiled(layer, x), program(layer, x))
    assert len(compiler.graphs) == 2
