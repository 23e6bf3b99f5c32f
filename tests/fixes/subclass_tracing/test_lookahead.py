"""Code after a graph break may keep the graph before it from being compiled, but only where it could tell."""

import textwrap

import pytest
import torch
from torch import nn

from harness import Compiler, assert_same

STEP = """\
def step(x, w, out, second_order):
    hidden = [(x @ w).tanh()]
    h = hidden[0] * 2
    loss = (h * h * hidden[0]).sum()
    torch._dynamo.graph_break()
{}
"""
HARMLESS = [
    "loss.backward(create_graph=False)",
    "loss.backward(create_graph=second_order)",
    "loss.backward()\nfor p in [w]: p.data -= p.grad",
    "loss.backward()\nh.data.mul_(2)",
    "out['h'] = h.data\nloss.backward()",
    "out['h'] = hidden[0].data.sum()\nloss.backward()",
    "out['total'] += h.data\nloss.backward()",
    "out['total'].add_(h.data).mul_(2)\nloss.backward()",
]
HARMFUL = [
    "torch.autograd.grad(loss, w, create_graph=not second_order)[0].square().sum().backward()",
    "second_order = True\ntorch.autograd.grad(loss, w, create_graph=second_order)[0].square().sum().backward()",
    "loss.backward(retain_graph=True)\nh.data.mul_(2)\nloss.backward()",
    "h.data[0] += 1\nloss.backward()",
    "h.data[1:] = 1\nloss.backward()",
    "h.data[0].mul_(2)\nloss.backward()",
    "h.data.view(-1)[0] = 1\nloss.backward()",
    "hidden[0].data.t().mul_(2)\nloss.backward()",
]


class Weight(nn.Parameter):
    pass


@pytest.mark.filterwarnings("ignore:dynamo_subclass_fix")
@pytest.mark.parametrize("ending", HARMLESS + HARMFUL)
def test_graph_before_the_break(ending):
    def run(compile):
        torch.manual_seed(0)
        exec(STEP.format(textwrap.indent(ending, "    ")), scope := {"torch": torch, "__name__": __name__})
        w, out = Weight(torch.randn(3, 3)), {"total": torch.zeros(3, 3)}
        compile(scope["step"])(torch.randn(3, 3), w, out, False)
        return w, w.grad, out

    compile = Compiler(fullgraph=False)
    assert_same(run(compile), run(lambda step: step))
    assert any("tanh" in graph.code for graph in compile.graphs) == (ending in HARMLESS)
