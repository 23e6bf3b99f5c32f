"""Fresh blocks that are compiled one by one share their graphs, and end up as eager leaves them."""

import gc

import pytest
import qlora_models
import torch
from native.bitsandbytes import eight_bit
from qlora_models import four_bit
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import dynamo_subclass_fix
from harness import assert_same, needs_torch

pytest.importorskip("bitsandbytes", minversion="0.46")
pytestmark = [needs_torch(2, 5, "modules never share a graph"), pytest.mark.filterwarnings("ignore:MatMul8bitLt")]
#: More than Dynamo compiles one function.
BLOCKS = 10


class Block(torch.nn.Module):
    def __init__(self, convert, checkpointed=False):
        super().__init__()
        self.layer, self.checkpointed = convert(torch.nn.Linear(64, 64)), checkpointed

    def forward(self, x):
        return checkpoint(self.layer, x, use_reentrant=False) if self.checkpointed else self.layer(x).relu()


def repacking(linear):
    pytest.importorskip("bitsandbytes", minversion="0.49")
    layer = four_bit(linear, double_quant=True).eval()
    layer.support_avx512bf16_for_cpu = True
    return layer


def twin_stacks(convert, count=BLOCKS, **settings):
    def stack():
        torch.manual_seed(0)
        return torch.nn.Sequential(*(Block(convert, **settings) for _ in range(count)))

    eager, model, counter = stack(), stack(), CompileCounterWithBackend("aot_eager")
    for block in model:
        block.compile(backend=counter, fullgraph=True)
    return eager, model, counter


def state_of(model):
    def of_layer(layer):
        settings = [vars(layer).get(name) for name in ("compute_dtype", "compute_type_is_set")]
        state = vars(getattr(layer, "state", None) or layer.weight.quant_state)
        held = [state.get(name) for name in ("CB", "SCB", "absmax", "nested", "packing_format_for_cpu")]
        return layer.weight.data, vars(layer.weight).get("CB"), layer.bias.data, settings, held

    return [of_layer(block.layer) for block in model]


@pytest.mark.parametrize(
    ("convert", "dtype", "checkpointed"),
    [
        (four_bit, torch.float32, False),
        (four_bit, torch.bfloat16, False),
        (four_bit, torch.float32, True),
        (eight_bit, torch.float16, False),
        (repacking, torch.float32, False),
    ],
)
def test_one_graph_serves_fresh_and_used_blocks(convert, dtype, checkpointed):
    eager, model, counter = twin_stacks(convert, checkpointed=checkpointed)
    x = torch.randn(2, 64, dtype=dtype, requires_grad=checkpointed)
    with torch.set_grad_enabled(checkpointed), dynamo_subclass_fix.watch() as report:
        assert_same([model(x), model(x)], [eager(x), eager(x)])
    assert_same(state_of(model), state_of(eager))
    assert (counter.frame_count, report.graphs, len(report.recompiles)) == (1, 1, 0)


@pytest.mark.parametrize("convert", [four_bit, eight_bit, repacking])
@torch.no_grad()
def test_block_with_another_input_keeps_nothing_of_the_attempt(convert):
    eager, model, counter = twin_stacks(convert, count=4)
    for index, dtype in enumerate((torch.bfloat16, torch.bfloat16, torch.float32, torch.float32)):
        x = torch.randn(2, 64, dtype=dtype)
        assert_same(model[index](x), eager[index](x))
    assert_same(state_of(model), state_of(eager))
    assert counter.frame_count == 2


@torch.no_grad()
def test_layer_that_a_call_does_not_reach_stays_fresh():
    def program(layer, x, is_used):
        x = x + 1
        return layer(x) if is_used else x

    layers, x = [four_bit(torch.nn.Linear(64, 64)) for _ in range(3)], torch.randn(2, 64, dtype=torch.bfloat16)
    compiled = torch.compile(program, backend="eager", fullgraph=True)
    for layer, is_used in zip(layers, (True, True, False)):
        compiled(layer, x, is_used)
    assert [layer.compute_type_is_set for layer in layers] == [True, True, False]
    assert layers[2].bias.dtype == torch.float32


@torch.no_grad()
def test_layer_behind_a_graph_break_is_changed_only_if_it_is_reached():
    def inner(layer, x):
        result = layer(x) if x.sum() > 0 else x
        return result + 1

    def outer(first, second, x):
        return inner(second, first(x) * 0 + x)

    compiled = torch.compile(outer, backend="eager")
    pairs = [[four_bit(torch.nn.Linear(64, 64)) for _ in range(2)] for _ in range(3)]
    for pair, sign in zip(pairs, (1, 1, -1)):
        compiled(*pair, torch.full((2, 64), float(sign)))
    assert [[layer.compute_type_is_set for layer in pair] for pair in pairs] == [[True] * 2] * 2 + [[True, False]]


@torch.no_grad()
def test_another_backend_compiles_for_itself():
    _, model, counter = twin_stacks(four_bit, count=3)
    other = CompileCounterWithBackend("eager")
    model[2].compile(backend=other)
    model(torch.randn(2, 64))
    assert (counter.frame_count, other.frame_count) == (1, 1)


@torch.no_grad()
def test_graph_for_an_object_that_is_gone_is_not_shared():
    def program(layer, x, settings):
        return layer(x) * settings.scale

    compiled, x = torch.compile(program, backend="eager", fullgraph=True), torch.randn(2, 64)
    for scale in range(3):
        settings = type("Settings", (), {"scale": scale})()
        for _ in range(2):
            eager, layer = qlora_models.twins()
            assert_same(compiled(layer, x, settings), program(eager, x, settings))
        del settings
        gc.collect()


@pytest.mark.parametrize(
    ("convert", "settings", "adapters"),
    [
        (four_bit, {"attention_bias": True, "mlp_bias": True}, {}),
        (four_bit, {}, {"checkpointing": True}),
        pytest.param(four_bit, {}, {"checkpointing": True, "reentrant": False}, marks=pytest.mark.slow),
        pytest.param(eight_bit, {}, {}, marks=pytest.mark.slow),
    ],
)
def test_qlora_blocks_train_in_two_graphs(convert, settings, adapters):
    pytest.importorskip("peft")
    eager, model = (
        qlora_models.with_adapters(qlora_models.base_model(convert, layers=5, **settings), **adapters) for _ in range(2)
    )
    counter, batches = CompileCounterWithBackend("aot_eager"), [qlora_models.batch(seed) for seed in range(2)]
    for block in model.get_base_model().model.layers:
        block.compile(backend=counter, fullgraph=True)
    torch.testing.assert_close(qlora_models.train(model, model, batches), qlora_models.train(eager, eager, batches))
    assert counter.frame_count <= 2
