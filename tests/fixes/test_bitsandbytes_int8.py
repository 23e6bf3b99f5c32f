"""On the installed bitsandbytes. tests/fixes/bitsandbytes_legacy_kernels runs these on 0.45 too."""

import functools

import pytest
import qlora_models
import torch
from native.bitsandbytes import eight_bit
from torch.utils.checkpoint import checkpoint

import dynamo_subclass_fix
from harness import Compiler, assert_same, needs_torch, run_python

bnb = pytest.importorskip("bitsandbytes")
pytestmark = [needs_torch(2, 4, "not patched"), pytest.mark.filterwarnings("ignore:MatMul8bitLt")]


def network(threshold=6.0, layers=2):
    torch.manual_seed(0)
    return torch.nn.Sequential(*[eight_bit(torch.nn.Linear(16, 16), threshold) for _ in range(layers)])


def activations(outliers, shape=(2, 3, 16), dtype=torch.float32):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(outliers))
    x[..., :outliers] = 9.5
    return x.to(dtype)


def step(run, model, x):
    model.zero_grad()
    x = x.clone().requires_grad_()
    result = run(x)
    result.float().square().sum().backward()
    return result, x.grad, [layer.bias.grad for layer in model]


def state_of(model):
    return [(m.weight.data, m.weight.CB, m.weight.SCB, m.state.CB, m.state.SCB, m.bias) for m in model]


@pytest.mark.parametrize(
    ("threshold", "dtype", "backend"),
    [
        (6.0, torch.float32, "aot_eager"),
        (0.0, torch.float32, "aot_eager"),
        (6.0, torch.float16, "aot_eager"),
        pytest.param(6.0, torch.float32, "inductor", marks=[pytest.mark.inductor, pytest.mark.slow]),
    ],
)
def test_training_is_one_graph_whatever_the_outliers(threshold, dtype, backend):
    eager, model, compiler = network(threshold), network(threshold), Compiler(backend)
    compiled = compiler(model)
    for outliers in (0, 3, 1):
        x = activations(outliers, dtype=dtype)
        assert_same(step(compiled, model, x), step(eager, eager, x))
    assert len(compiler.graphs) == 1
    assert_same(state_of(model), state_of(eager))


def test_evaluation_between_steps_compiles_once_for_each_mode():
    eager, model, compiler = network(), network(), Compiler()
    compiled = compiler(model)
    for outliers in (1, 2):
        x = activations(outliers, shape=(3, 16))
        assert_same(step(compiled.train(), model, x), step(eager.train(), eager, x))
        with torch.no_grad():
            assert_same((compiled.eval()(x), model(x)), (eager.eval()(x), eager(x)))
    assert len(compiler.graphs) == 2


def test_checkpointing_with_changing_lengths():
    eager, model, compiler = network(), network(), Compiler()
    compiled = compiler(lambda x: checkpoint(model, x, use_reentrant=False))
    for tokens in (3, 5, 7):
        x = activations(2, shape=(2, tokens, 16))
        assert_same(step(compiled, model, x), step(eager, eager, x))
    assert len(compiler.graphs) == 2


def test_autocast():
    eager, model, x = network(layers=1), network(layers=1), activations(0)

    def under_autocast(run):
        return torch.autocast("cpu", torch.bfloat16)(lambda x: run(x))

    assert_same(step(under_autocast(Compiler()(model)), model, x), step(under_autocast(eager), eager, x))


@needs_torch(2, 5, "a graph serves one module only")
def test_layers_compiled_one_by_one_share_graphs():
    eager, model, compiler, x = network(layers=10), network(layers=10), Compiler(), activations(2)
    call = compiler(lambda x, layer: layer(x))

    def compiled(x):
        return functools.reduce(call, model, x)

    for run in (compiled, compiled, model, compiled):
        assert_same(step(run, model, x), step(eager, eager, x))
    assert len(compiler.graphs) == 1


def test_forward_that_was_bound_before_the_patch_went_on():
    eager, x = network(), activations(2)
    with dynamo_subclass_fix.disabled():
        model = network()
        for layer in model:
            layer._old_forward = layer.forward
    compiled = Compiler()(lambda x: model[1]._old_forward(model[0]._old_forward(x)))
    assert_same(step(compiled, model, x), step(eager, eager, x))


def test_bias_follows_inputs_whose_dtype_changes_back():
    eager, model = network(layers=1), network(layers=1)
    compiled = Compiler()(model)
    for dtype in (torch.float32, torch.float32, torch.float16, torch.float32):
        x = activations(0, dtype=dtype)
        assert_same((step(compiled, model, x), state_of(model)), (step(eager, eager, x), state_of(eager)))


def test_wrapper_that_another_library_put_on_first_still_runs():
    with dynamo_subclass_fix.disabled():
        forward = bnb.nn.Linear8bitLt.forward
        bnb.nn.Linear8bitLt.forward = functools.wraps(forward)(lambda self, x: forward(self, x) + 1)
    try:
        eager, model, x = network(), network(), activations(2)
        assert_same(step(Compiler()(model), model, x), step(eager, eager, x))
    finally:
        with dynamo_subclass_fix.disabled():
            bnb.nn.Linear8bitLt.forward = forward


@pytest.mark.slow
def test_forward_that_another_library_replaced_is_not_bypassed():
    replace = "import torch, bitsandbytes as bnb; bnb.nn.Linear8bitLt.forward = lambda self, x: x + 1"
    use = "print(torch.compile(bnb.nn.Linear8bitLt(2, 2), backend='eager')(torch.zeros(2)).tolist())"
    done = run_python("-c", f"{replace}; import dynamo_subclass_fix; {use}")
    assert done.stdout.splitlines()[-1] == "[1.0, 1.0]", done.stderr
    assert "Linear8bitLt.forward has been replaced by __main__.<lambda>" in done.stderr


def test_no_dequantised_weight_is_kept_for_backward():
    model, x = network(), activations(1, shape=(1, 16)).requires_grad_()
    compiled = Compiler()(model)
    assert max(qlora_models.saved_for_backward(lambda: compiled(x), model)) <= 16 * 4


def test_layer_with_trainable_weights_is_left_to_the_library():
    layer, x = bnb.nn.Linear8bitLt(16, 16, has_fp16_weights=True).eval().requires_grad_(False), activations(0)
    assert_same(Compiler(fullgraph=False)(layer)(x), layer(x))


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
def test_lora_on_a_language_model(checkpointing):
    pytest.importorskip("peft")
    eager, model = (qlora_models.with_adapters(qlora_models.base_model(eight_bit), checkpointing) for _ in range(2))
    compiler, batches = Compiler(), [qlora_models.batch(seed) for seed in range(3)]
    assert_same(qlora_models.train(model, compiler(model), batches), qlora_models.train(eager, eager, batches))
    assert len(compiler.graphs) == 1
