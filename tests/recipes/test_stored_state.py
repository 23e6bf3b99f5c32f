"""After the same steps, a model stores what it would after eager ones, and that loads with the patches off."""

import copy
import pickle

import pytest
import torch
from qlora_models import base_model, batch, four_bit, train, with_adapters
from torch.ao import quantization
from wrapper_classes import int8

import dynamo_subclass_fix
from harness import Compiler, assert_same, needs_torch

pytestmark = needs_torch(2, 4, "subclasses are not traced")


def four_bit_layer(repacks=False):
    pytest.importorskip("bitsandbytes", minversion="0.49" if repacks else "0.46")
    layer = four_bit(torch.nn.Linear(64, 64, bias=False), compute_dtype=torch.float32).eval()
    layer.support_avx512bf16_for_cpu = repacks
    return layer


def int8_layer():
    return (
        pytest.importorskip("bitsandbytes", minversion="0.46").nn.Linear8bitLt(64, 64, has_fp16_weights=False).to("cpu")
    )


def traceable_layer():
    layer = torch.nn.Linear(64, 64)
    layer.weight = torch.nn.Parameter(int8(64, 64), requires_grad=False)
    return layer


def quantisation_aware(version, observes=True):
    model = torch.nn.Sequential(torch.nn.Linear(64, 4))
    model.qconfig = quantization.get_default_qat_qconfig("x86", version)
    model = quantization.prepare_qat(model)
    return model if observes else model.apply(quantization.disable_observer).apply(quantization.disable_fake_quant)


RECIPES = {
    "4-bit": four_bit_layer,
    "int8": int8_layer,
    "traceable": traceable_layer,
    "fused qat": lambda: quantisation_aware(1),
    "unfused qat": lambda: quantisation_aware(0),
    "unfused qat, not observing": lambda: quantisation_aware(0, observes=False),
}


@pytest.mark.parametrize("make", RECIPES.values(), ids=RECIPES)
def test_state_dict_and_pickle_are_eagers(make):
    stored = []
    for compile in (Compiler(), lambda program: program):
        torch.manual_seed(0)
        model = make()
        run = compile(lambda x, model=model: model(x))
        for _ in range(2):
            run(torch.randn(2, 64))
        stored.append(pickle.dumps(model.state_dict()))
    with dynamo_subclass_fix.disabled():
        assert_same(*map(pickle.loads, stored))


def test_observer_that_is_switched_on_later_sizes_its_buffers():
    results = []
    for compile in (Compiler(), lambda program: program):
        torch.manual_seed(0)
        model, x = quantisation_aware(0, observes=False), torch.randn(2, 64)
        run = compile(lambda x, model=model: model(x))
        run(x)
        model.apply(quantization.enable_observer).apply(quantization.enable_fake_quant)
        results.append((run(x), model.state_dict()))
    assert_same(*results)


def test_adapter_is_saved_as_after_eager(tmp_path):
    pytest.importorskip("peft")
    load_file = pytest.importorskip("safetensors.torch").load_file
    for name, compile in (("compiled", Compiler()), ("eager", lambda program: program)):
        model = with_adapters(base_model())
        train(model, compile(model), [batch()])
        model.save_pretrained(tmp_path / name)
    assert_same(*(load_file(tmp_path / name / "adapter_model.safetensors") for name in ("compiled", "eager")))


def test_int8_layer_keeps_one_copy_of_its_codes():
    layer, x = int8_layer(), torch.randn(2, 64)
    layer(x)
    layer = copy.deepcopy(layer)
    layer.state.CB = layer.state.CB.clone()
    Compiler()(lambda x: layer(x))(x)
    assert layer.weight.data_ptr() == layer.state.CB.data_ptr()


def test_saving_a_repacked_layer_costs_no_graph_each_time():
    layer, compiler, x = four_bit_layer(repacks=True), Compiler(), torch.randn(2, 64)
    eager, run = copy.deepcopy(layer), compiler(lambda x: layer(x))
    with torch.no_grad():
        for _ in range(4):
            assert_same((run(x), layer.state_dict()), (eager(x), eager.state_dict()))
    assert len(compiler.graphs) == 1
