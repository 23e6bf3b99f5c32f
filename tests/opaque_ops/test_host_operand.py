"""What Inductor makes of an operator that must not be captured. No kernel is built, so no GPU is needed."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from dynamo_subclass_fix import opaque
from harness import needs_torch

pytestmark = needs_torch(2, 4, "a fake CUDA tensor needs a driver")

pair = opaque(lambda x: (x * 2, x * 3), like=lambda x: (torch.empty_like(x), torch.empty_like(x)))


@pytest.fixture
def traced():
    with FakeTensorMode(shape_env=ShapeEnv()):
        x = torch.empty(3, device="cuda")
        module = make_fx(lambda x: pair(x))(x)
    module.graph.eliminate_dead_code()
    return module, x


def test_operand_is_not_folded_into_a_kernel(traced):
    from torch._inductor.fx_passes.joint_graph import constant_fold_uniform_value

    module, _ = traced
    constant_fold_uniform_value(module)
    assert "dynamo_subclass_fix.host_operand.default" in [str(node.target) for node in module.graph.nodes]


@needs_torch(2, 8, "a graph is captured whole or not at all")
def test_unpacking_of_the_results_is_not_captured(traced):
    from torch._inductor.debug import DebugContext
    from torch._inductor.graph import GraphLowering
    from torch._inductor.scheduler import Scheduler
    from torch._inductor.virtualized import V

    module, x = traced
    settings = torch._inductor.config.patch({"triton.cudagraphs": True, "graph_partition": True})
    with settings, V.set_fake_mode(x.fake_mode), V.set_debug_handler(DebugContext()):
        graph = GraphLowering(module, example_inputs=[x], shape_env=x.fake_mode.shape_env)
        with V.set_graph_handler(graph):
            graph.run(x)
            graph.init_wrapper_code()
            _, partitions = Scheduler(graph.operations).graph_partition()
    assert graph.disable_cudagraphs_reason or all(partition.skip_cudagraph for partition in partitions)
