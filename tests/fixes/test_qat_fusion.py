"""Under Inductor, fused fake quantisation equals eager's bit for bit."""

import pytest
import torch
from torch.ao import quantization
from torch.ao.quantization import FakeQuantize, FusedMovingAvgObsFakeQuantize

from harness import needs_torch

pytestmark = [needs_torch(2, 4, "not fused"), pytest.mark.inductor, pytest.mark.filterwarnings("ignore")]
PER_CHANNEL = {
    "observer": quantization.MovingAveragePerChannelMinMaxObserver,
    "dtype": torch.qint8,
    "qscheme": torch.per_channel_symmetric,
    "quant_min": -128,
    "quant_max": 127,
}
UNUSUAL = torch.tensor([float("nan"), float("inf"), -float("inf"), 1e30, -1e30])


def history(quantiser, run):
    def step(seed, unusual=False):
        x = torch.randn(6, 5, 40, generator=torch.Generator().manual_seed(seed)) * (1 + seed)
        if unusual:
            x[0, 0, :5] = UNUSUAL
        result = run(x.requires_grad_())
        result.backward(torch.full_like(x, 3))
        return result.detach(), x.grad, {name: value.clone() for name, value in quantiser.state_dict().items()}

    steps = [step(0), step(1)]
    quantiser.disable_fake_quant()
    steps.append(step(2))
    quantiser.enable_fake_quant()
    quantiser.disable_observer()
    return [*steps, step(3, unusual=True)]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (FusedMovingAvgObsFakeQuantize, {}),
        (FusedMovingAvgObsFakeQuantize, PER_CHANNEL),
        (FakeQuantize, {**PER_CHANNEL, "ch_axis": 1}),
        pytest.param(FakeQuantize, {}, marks=pytest.mark.slow),
    ],
)
def test_values_gradients_and_state_are_eagers(kind, settings):
    eager, quantiser = kind(**settings), kind(**settings)
    compiled = torch.compile(lambda x: quantiser(x), fullgraph=True)
    torch.testing.assert_close(history(quantiser, compiled), history(eager, eager), rtol=0, atol=0)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        compiled(torch.ones(6, 5, 40, requires_grad=True))
    shapes = [event.input_shapes[0] for event in profile.events() if "fake_quantize" in event.name]
    assert shapes
    assert [6, 5, 40] not in shapes
