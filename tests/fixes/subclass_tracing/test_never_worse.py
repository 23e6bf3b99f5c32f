"""What stock torch compiles well compiles the same with the patches on."""

import contextlib
import copy
import re

import pytest
import torch
import torch.nn.functional as F
from subclass_zoo import Bare, Shifting, of, plain
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import dynamo_subclass_fix
from harness import Compiler, assert_same, needs_torch


class Cubed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return grad * 3 * ctx.saved_tensors[0] ** 2


def ordinary_model(compile):
    block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)

    def program(x, options):
        y = checkpoint(block, Cubed.apply(x), use_reentrant=False)
        y[0] = len(options) + (y > 0).sum()
        if y.sum() > 0:
            y = -y
        return F.softmax(y, -1), copy.copy(options), isinstance(y, Bare)

    run = compile(program)
    return [run(torch.randn(rows, 2, 8, requires_grad=True), {"a": 1}) for rows in (3, 4)]


def two_tensor(compile):
    return compile(lambda x: x.sin() * 2)(TwoTensor(plain(), plain()))


def nested_tensor(compile):
    jagged = torch.nested.nested_tensor([torch.randn(2, 3), torch.randn(4, 3)], layout=torch.jagged)
    return compile(lambda x: x.sin() * 2)(jagged).values()


def masked_tensor(compile):
    return compile(lambda x: x.sin())(torch.masked.masked_tensor(plain(), plain() > 0)).get_data()


def lazy_layer(compile):
    return compile(nn.Sequential(nn.LazyLinear(2), nn.ReLU()))(plain())


def distributed_tensor(compile):
    from torch.distributed._tensor import DeviceMesh, DTensor, Replicate

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        mesh = DeviceMesh("cpu", [0])
        return compile(lambda x: (x + x).to_local())(DTensor.from_local(plain(), mesh, [Replicate()]))
    finally:
        torch.distributed.destroy_process_group()


def withheld_class(compile):
    if not hasattr(torch._dynamo.config, "nontraceable_tensor_subclasses"):
        pytest.skip("this torch has no nontraceable_tensor_subclasses")
    with torch._dynamo.config.patch(nontraceable_tensor_subclasses={Bare}):
        return compile(lambda x, p: (x.sin(), p + 1))(of(Bare)(), plain())


def graphs_and_result(case):
    torch.manual_seed(0)
    torch._dynamo.reset()
    compiler = Compiler(fullgraph=False)
    result = case(compiler)
    texts = [graph.print_readable(print_output=False) for graph in compiler.graphs]
    return [re.sub("#.*", "", text) for text in texts], result


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "case", [ordinary_model, two_tensor, nested_tensor, masked_tensor, lazy_layer, distributed_tensor, withheld_class]
)
def test_same_graphs_as_stock(case):
    with dynamo_subclass_fix.disabled():
        stock_graphs, stock_result = graphs_and_result(case)
    graphs, result = graphs_and_result(case)
    assert_same(result, stock_result)
    if case is nested_tensor:  # Its graphs name a counter that runs through the process.
        graphs, stock_graphs = len(graphs), len(stock_graphs)
    assert graphs == stock_graphs


def test_class_registered_with_torch_is_traced_and_stays_registered(same_result):
    registered = getattr(torch._dynamo.config, "traceable_tensor_subclasses", set())
    registered.add(Shifting)
    try:
        same_result(lambda x: x.cos() + 1, of(Shifting))
        assert Shifting in registered
    finally:
        registered.discard(Shifting)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("weight_class", [nn.Parameter, type("Marked", (nn.Parameter,), {})])
def test_export_is_left_to_torch(strict, weight_class):
    def exported(switch):
        torch.manual_seed(0)
        layer = nn.Sequential(nn.Linear(3, 3))
        layer[0].weight = weight_class(layer[0].weight.data)
        with switch:
            try:
                return torch.export.export(layer, (plain(),), strict=strict).graph_module.code
            except Exception as error:  # noqa: BLE001 - where stock refuses, so must we, and in the same way
                return type(error)

    assert exported(contextlib.nullcontext()) == exported(dynamo_subclass_fix.disabled())


@needs_torch(2, 12, "aot_compile may be absent, or refuse the eager backend")
def test_first_call_of_a_four_bit_layer_compiles_ahead_of_time():
    bitsandbytes = pytest.importorskip("bitsandbytes", minversion="0.46")
    layer, x = bitsandbytes.nn.Linear4bit(64, 64, quant_type="nf4").to("cpu").eval(), torch.randn(2, 64)
    with torch.no_grad(), torch._dynamo.config.patch(enable_aot_compile=True):
        compiled = torch.compile(call_layer, fullgraph=True, backend="eager").aot_compile(((layer, x), {}))
        assert_same(compiled(layer, x), layer(x))


def call_layer(layer, x):
    return layer(x)
