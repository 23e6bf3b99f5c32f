"""A 4-bit layer chooses its compute dtype at its first call."""

import itertools
import warnings

import pytest
import torch
from qlora_models import twins

import dynamo_subclass_fix
from harness import Compiler, assert_same

pytest.importorskip("bitsandbytes", minversion="0.46")
FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16


def state_of(layer):
    return layer.compute_dtype, layer.compute_type_is_set, layer.bias.detach()


@pytest.mark.filterwarnings("ignore:Input type into Linear4bit")
@pytest.mark.parametrize(
    ("configured", "given"), list(itertools.product([None, FP32, BF16], [FP32, BF16, FP16])), ids=str
)
def test_layer_ends_as_in_eager_after_one_compilation(configured, given):
    eager, layer = twins(compute_dtype=configured)
    compiler, x = Compiler(), torch.randn(2, 64, dtype=given)
    compiled = compiler(layer)
    for _ in range(2):
        assert_same((compiled(x), state_of(layer)), (eager(x), state_of(eager)))
    assert len(compiler.graphs) == 1


def test_first_input_decides_for_later_ones():
    eager, layer = twins()
    compiled = Compiler()(layer)
    for dtype in (BF16, FP32, BF16):
        x = torch.randn(2, 64, dtype=dtype)
        assert_same((compiled(x), state_of(layer)), (eager(x), state_of(eager)))


def test_warning_about_a_slow_dtype_is_given_as_in_eager(caplog):
    def messages(forward):
        caplog.clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            forward(torch.randn(2, 64, dtype=FP16))
        return [text for text in (*caplog.messages, *(str(w.message) for w in caught)) if "Linear4bit" in text]

    eager, layer = twins(compute_dtype=FP32)
    eager.compute_type_is_set = layer.compute_type_is_set = False
    expected = messages(eager)
    assert len(expected) == 1
    assert messages(Compiler()(layer)) == expected


def test_layer_with_accelerates_hook_from_before_the_patches():
    hooks = pytest.importorskip("accelerate.hooks")
    with dynamo_subclass_fix.disabled():
        eager, layer = (hooks.add_hook_to_module(twin, hooks.ModelHook()) for twin in twins())
    compiler, x = Compiler(), torch.randn(2, 64, dtype=BF16)
    compiled = compiler(lambda x: layer(x))
    assert_same([compiled(x), compiled(x)], [eager(x), eager(x)])
    assert len(compiler.graphs) == 1


@pytest.mark.parametrize("in_helper", [False, True])
def test_compute_dtype_that_is_read_before_the_choice_is_never_stale(in_helper):
    def is_undecided(layer):
        return layer.compute_dtype is None

    def reads_itself(layer):
        return layer.compute_dtype, layer(x)

    def calls_helper(layer):
        return is_undecided(layer), layer(x)

    program = calls_helper if in_helper else reads_itself
    x = torch.randn(2, 64)
    eager, layer = twins()
    compiled = Compiler()(program)
    for _ in range(2):
        assert_same(compiled(layer), program(eager))


def test_layer_that_is_not_called_stays_undecided():
    layers = torch.nn.ModuleList(twins())
    Compiler()(lambda x: layers[0](x))(torch.randn(2, 64))
    assert [layer.compute_type_is_set for layer in layers] == [True, False]
