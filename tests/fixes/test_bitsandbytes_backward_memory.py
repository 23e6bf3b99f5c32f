import copy

import pytest
import torch
from qlora_models import four_bit, saved_for_backward
from torch.utils.checkpoint import checkpoint

import dynamo_subclass_fix
from harness import Compiler, assert_same

bnb = pytest.importorskip("bitsandbytes", minversion="0.46")
WIDTH = 256


def stack(double_quant=False):
    layers = [four_bit(torch.nn.Linear(WIDTH, WIDTH), double_quant=double_quant) for _ in range(2)]
    return torch.nn.Sequential(layers[0], torch.nn.Tanh(), layers[1])


def gradients(forward, model, x):
    return torch.autograd.grad(forward(x).float().square().sum(), [x, model[0].bias, model[2].bias])


@pytest.mark.parametrize(
    ("backend", "double_quant", "checkpointing", "autocast"),
    [
        ("aot_eager", False, False, False),
        ("aot_eager", True, False, True),
        ("aot_eager", True, True, False),
        pytest.param("inductor", True, False, False, marks=pytest.mark.inductor),
    ],
)
def test_no_dequantised_weight_is_kept_for_backward(backend, double_quant, checkpointing, autocast):
    def forward(x):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            return checkpoint(model, x, use_reentrant=False) if checkpointing else model(x)

    model, x = stack(double_quant), torch.randn(2, WIDTH, requires_grad=True)
    compiled = Compiler(backend)(forward)
    compiled(x)  # Else the count would include what is saved while tracing.
    assert sum(saved_for_backward(lambda: compiled(x), model)) < model[0].weight.numel()
    tolerance = 2e-2 if autocast else 1e-4  # The gradients are float32, but were computed in bfloat16.
    got, expected = gradients(compiled, model, x), gradients(forward, model, x)
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)


def test_weight_in_the_layout_of_intels_extension_is_read_as_such(monkeypatch):
    def dequantise(packed, state):
        return kernel(packed, unmarked) * (-1 if getattr(state, "ipex", False) else 1)

    layer, x = four_bit(torch.nn.Linear(64, 64)), torch.randn(2, 64, requires_grad=True)
    kernel, unmarked = bnb.functional.dequantize_4bit, copy.deepcopy(layer.weight.quant_state)
    monkeypatch.setattr(bnb.functional, "dequantize_4bit", dequantise)
    layer.weight.quant_state.ipex = True
    assert_same(*(torch.autograd.grad(forward(x).sum(), x) for forward in (Compiler()(layer), layer)))


def test_eager_gradients_are_the_same_bit_for_bit():
    model, x = stack(double_quant=True), torch.randn(2, WIDTH, requires_grad=True)
    patched = gradients(model, model, x)
    with dynamo_subclass_fix.disabled():
        assert all(map(torch.equal, patched, gradients(model, model, x)))


def test_ordering_operator_is_well_formed():
    pytest.importorskip("dynamo_subclass_fix.fixes.bitsandbytes.bitsandbytes_backward_memory")
    torch.library.opcheck(torch.ops.dynamo_subclass_fix.copy_after.default, (torch.rand(4), torch.rand(2, 3)))
