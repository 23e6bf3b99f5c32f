"""Run by test_releases.py, with an old bitsandbytes and the stand-in for its CUDA library."""

import functools
import itertools

import bitsandbytes as bnb
import pytest
import qlora_models
import torch
from native.bitsandbytes import four_bit

from harness import Compiler, assert_same

FORMATS = list(itertools.product(["nf4", "fp4"], [False, True]))
BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.inductor)]


def network(dtype=torch.float32):
    """One layer of each format."""
    torch.manual_seed(0)
    sizes = [(64, 128), (128, 64)] * 2
    layers = [four_bit(torch.nn.Linear(*size, dtype=dtype), *form, dtype) for size, form in zip(sizes, FORMATS)]
    return torch.nn.Sequential(*layers)


@pytest.mark.parametrize(("quant_type", "double_quant"), FORMATS)
def test_stand_in_approximates_the_unquantised_layer(quant_type, double_quant):
    linear, x = torch.nn.Linear(128, 64), torch.randn(2, 128)
    layer = four_bit(linear, quant_type, double_quant, torch.float32)
    assert (layer(x) - linear(x)).norm() < 0.2 * linear(x).norm()
    assert_same(layer(x[:1]), layer(x)[:1])


@pytest.mark.parametrize("backend", BACKENDS)
def test_training_is_one_graph_that_keeps_no_dequantised_weight(backend):
    def step(run, x):
        result = run(x)
        return result, torch.autograd.grad(result.square().sum(), x)

    eager, model, compiler = network(), network(), Compiler(backend)
    compiled = compiler(model)
    for _ in range(2):
        x = torch.randn(1, 2, 64, requires_grad=True)
        assert_same(step(compiled, x), step(eager, x))
    assert max(qlora_models.saved_for_backward(lambda: compiled(x), model)) < 64 * 128
    assert len(compiler.graphs) == 1


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("dtype", "shape"), [(torch.bfloat16, (1, 1, 64)), (torch.float32, (1, 64))])
def test_one_token_inference_is_one_graph(backend, dtype, shape):
    eager, compiler = network(dtype), Compiler(backend)
    compiled = compiler(network(dtype))
    with torch.no_grad():
        for _ in range(2):
            x = torch.randn(shape, dtype=dtype)
            assert_same(compiled(x), eager(x))
    assert len(compiler.graphs) == 1


def test_functions_called_directly():
    def program(weight, x, whole, row):
        state, functional = weight.quant_state, bnb.functional
        absmax = functional.dequantize_blockwise(state.absmax, state.state2) + state.offset
        return (
            functional.dequantize_4bit(weight, state),
            functional.dequantize_4bit(weight.t(), quant_state=state),
            functional.dequantize_4bit(weight.t(), absmax=absmax, out=whole, quant_type="nf4") + 1,
            functional.gemv_4bit(x, weight.t(), out=row, state=state) + 1,
        )

    weight, x = network()[1].weight, torch.randn(1, 128)
    ours, theirs = ([torch.zeros(64, 128), torch.zeros(1, 64)] for _ in range(2))
    assert_same((Compiler()(program)(weight, x, *ours), ours), (program(weight, x, *theirs), theirs))


@pytest.mark.slow
@pytest.mark.parametrize(("quant_type", "double_quant", "checkpointing"), [("nf4", True, True), ("fp4", False, False)])
def test_qlora_on_a_language_model(quant_type, double_quant, checkpointing):
    convert = functools.partial(four_bit, quant_type=quant_type, double_quant=double_quant)
    eager, model = (qlora_models.with_adapters(qlora_models.base_model(convert), checkpointing) for _ in range(2))
    compiler, batches = Compiler(), [qlora_models.batch(seed) for seed in range(3)]
    assert_same(qlora_models.train(model, compiler(model), batches), qlora_models.train(eager, eager, batches))
    assert len(compiler.graphs) == 1
