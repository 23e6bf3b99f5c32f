"""Small models for quantisation-aware training, and their comparison with eager."""

import copy

import torch
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx

from harness import Compiler, assert_same


def folded():
    """The smallest model in which a convolution reads the statistics that its batch norm then updates."""
    return nn.Sequential(nn.Conv2d(3, 4, 1, bias=False), nn.BatchNorm2d(4)).train()


class Gated(nn.Module):
    """Its sigmoid gets a fake-quantiser with fixed parameters, which is never a fused one."""

    def __init__(self):
        super().__init__()
        self.body, self.gate, self.head = folded(), nn.Sigmoid(), nn.Linear(4, 2)

    def forward(self, x):
        x = self.body(x)
        return self.head((self.gate(x) + x).mean((2, 3)))


def batch(size=4):
    """Images with an odd number of pixels, so that no mean in `Gated` falls on a rounding boundary.

    That model averages quantised values and rounds the mean to the same grid. The mean of an even number of them can
    lie exactly halfway between two levels, and the order of summation, which Inductor changes, then picks the level.
    """
    return torch.randn(size, 3, 3, 3) * 3


def without_ties(mapping):
    """The mapping, with weights on the levels from -127, not -128, to 127.

    On 256 levels, an unfused symmetric quantiser puts each channel's largest weight at exactly 127.5 steps from zero.
    Its last bit, which depends on the order of summation and so on the CPU, then picks its level and whether it gets a
    gradient. On 255 levels it lies in the middle of one.
    """

    def narrowed(qconfig):
        is_symmetric = qconfig.weight is quantization.default_per_channel_weight_fake_quant
        return qconfig._replace(weight=qconfig.weight.with_args(quant_min=-127)) if is_symmetric else qconfig

    for kind, qconfig in list(mapping.object_type_qconfigs.items()):
        mapping.set_object_type(kind, narrowed(qconfig))
    return mapping.set_global(narrowed(mapping.global_qconfig))


def prepare(model, mapping=None):
    return quantize_fx.prepare_qat_fx(model, mapping or quantization.get_default_qat_qconfig_mapping("x86"), (batch(),))


def train(model, run, sizes=(4, 4)):
    optimizer, steps = torch.optim.SGD(model.parameters(), lr=0.01), []
    for size in sizes:
        optimizer.zero_grad()
        output = run(batch(size))
        loss = (output * torch.randn(output.shape)).sum()
        loss.backward()
        steps.append((loss.detach(), {name: weight.grad.clone() for name, weight in model.named_parameters()}))
        optimizer.step()
    return steps, copy.deepcopy(dict(model.state_dict()))


def check(scenario, backend="aot_eager", fullgraph=True):
    """Run `scenario(compile)` eagerly and compiled. Gives the graphs."""
    compiler, results = Compiler(backend, fullgraph), []
    for compile in (lambda model: model, compiler):
        torch.manual_seed(0)
        results.append(scenario(compile))
    assert_same(results[1], results[0])
    return compiler.graphs
