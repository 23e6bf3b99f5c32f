"""What Inductor looks at before it captures a graph. tests/gpu runs the captures themselves."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from dynamo_subclass_fix import opaque
from harness import needs_torch

pytestmark = needs_torch(2, 4, "a fake CUDA tensor needs a driver")


def operators_in_graph(device, **options):
    double = opaque(lambda x: x * 2, like=torch.empty_like, **options)
    with FakeTensorMode():
        graph = make_fx(lambda x: double(x))(torch.empty(3, device=device)).graph
    return [node for node in graph.nodes if str(node.target).startswith("dynamo_subclass_fix.")]


def is_tagged(node):
    return "cudagraph_unsafe" in {tag.name for tag in node.target.tags}


def test_call_on_a_gpu_is_marked_as_uncapturable_in_both_ways():
    on_host, call = operators_in_graph("cuda")
    assert on_host.meta["val"].device.type == "cpu"
    assert on_host in call.all_input_nodes
    assert is_tagged(call) == hasattr(torch.Tag, "cudagraph_unsafe")


def test_capturable_call_has_neither_mark():
    (call,) = operators_in_graph("cuda", capturable=True)
    assert not is_tagged(call)


def test_call_on_a_cpu_has_no_further_operand():
    assert len(operators_in_graph("cpu")) == 1


def test_option_must_be_a_flag():
    with pytest.raises(TypeError, match="`capturable` must be True or False, not 'no'"):
        opaque(print, capturable="no")
