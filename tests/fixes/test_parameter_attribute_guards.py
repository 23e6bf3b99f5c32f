import pytest
import torch

from dynamo_subclass_fix import watch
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


@needs_torch(2, 5, "modules are not guarded")
@pytest.mark.parametrize("cls", [torch.nn.Parameter, Packed])
@pytest.mark.parametrize(
    ("program", "is_needed"),
    [
        pytest.param(lambda layer, weight: layer.weight * layer.weight.gain, True, id="read"),
        pytest.param(lambda layer, weight: layer.pair[0] * layer.pair[0].gain, True, id="read in a tuple"),
        pytest.param(lambda layer, weight: layer.weight * hasattr(layer.weight, "absent"), True, id="absent"),
        pytest.param(lambda layer, weight: layer.weight * 2, True, id="not read"),
        pytest.param(lambda layer, weight: weight * weight.gain, False, id="argument"),
    ],
)
def test_patch_counts_as_used_only_for_a_weight_whose_guards_torch_would_skip(cls, program, is_needed):
    layer = torch.nn.Module()
    layer.weight = cls(torch.ones(2))
    layer.weight.gain, layer.pair = 2, (layer.weight,)
    with watch() as report:
        Compiler("eager")(program)(layer, layer.weight)
    (patch,) = [patch for patch in report.patches if patch.name == "parameter-attribute-guards"]
    assert patch.used == (is_needed and patch.state == "applied")
