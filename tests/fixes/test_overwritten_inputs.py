import contextlib

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

import dynamo_subclass_fix
from harness import Compiler, assert_same, needs_torch

pytestmark = needs_torch(2, 1, "the partitioner is not patched")


def _scaled(x, average):
    y = x * (average + 1).sqrt()
    average.mul_(3)
    return y


def _scaled_by_a_view(x, average):
    y = x * average.view(2, 1).t().expand(2, 2).exp()
    average.mul_(3)
    return y


@pytest.mark.parametrize("program", [_scaled, _scaled_by_a_view])
@pytest.mark.parametrize(
    "backend", ["aot_eager_decomp_partition", pytest.param("inductor", marks=pytest.mark.inductor)]
)
def test_backward_sees_the_value_that_forward_read(program, backend):
    results = []
    for run in (program, Compiler(backend)(program)):
        x, average = torch.ones(2, 2, requires_grad=True), torch.tensor([1.0, 2.0])
        (run(x, average) + run(x, average)).sum().backward()
        results.append((x.grad, average))
    assert_same(results[1], results[0])


@pytest.mark.inductor
@needs_torch(2, 7, "AOTAutograd's cache is off")
def test_graph_that_stock_torch_has_cached_is_not_used():
    def gradient():
        torch._dynamo.reset()
        x = torch.ones(3, requires_grad=True)
        torch.compile(_scaled, fullgraph=True)(x, torch.full((3,), 3.0)).sum().backward()
        return x.grad.tolist()

    with dynamo_subclass_fix.disabled(), contextlib.suppress(RuntimeError):  # It is wrong, or raises.
        gradient()
    assert gradient() == [2, 2, 2]


def test_models_without_the_fault_keep_their_graphs():
    def graphs():
        found = []

        def keep(graph, inputs):
            found.append(graph.code)
            return torch._functorch.aot_autograd.make_boxed_func(graph)

        model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.InstanceNorm2d(4))
        backend = aot_autograd(
            fw_compiler=keep, partition_fn=min_cut_rematerialization_partition, keep_inference_input_mutations=True
        )
        torch.compile(model, backend=backend, fullgraph=True)(torch.randn(2, 3, 2, 2)).sum().backward()
        return found

    ours = graphs()
    with dynamo_subclass_fix.disabled():
        assert graphs() == ours
    assert len(ours) == 2
