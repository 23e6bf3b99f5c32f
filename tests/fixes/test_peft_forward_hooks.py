import pytest
import torch
from qlora_models import base_model, batch, with_adapters

import dynamo_subclass_fix
from harness import Compiler, assert_same, needs_torch

peft = pytest.importorskip("peft")
pytestmark = needs_torch(2, 4, "the patch is not available")


def test_batch_that_mixes_adapters_still_gets_its_hooks():
    def logits(**settings):
        return model(batch()["input_ids"], **settings).logits

    model = with_adapters(base_model(None)).eval()
    mixed = logits(adapter_names=["default", "__base__"])
    assert not torch.allclose(mixed[1], logits()[1])
    with dynamo_subclass_fix.disabled():
        assert torch.equal(mixed, logits(adapter_names=["default", "__base__"]))


def test_tuner_behind_a_wrapper_still_gets_its_hooks():
    model, settings = with_adapters(base_model(None)).eval(), {"adapter_names": ["default", "__base__"]}
    expected = model(batch()["input_ids"], **settings).logits
    model.base_model = torch.compiler.disable(model.base_model)  # The wrapper of torch.compile, without its cost.
    assert torch.equal(model(batch()["input_ids"], **settings).logits, expected)


def test_tuner_with_hooks_of_its_own_keeps_them():
    class Counting(peft.LoraModel):
        def _enable_peft_forward_hooks(self, *args, **kwargs):
            calls.append(kwargs)
            return super()._enable_peft_forward_hooks(*args, **kwargs)

    calls, model = [], with_adapters(base_model(None))
    model.base_model.__class__ = Counting
    model(**batch())
    assert len(calls) == 1


def test_tuner_without_hooks_is_one_graph():
    config = peft.IA3Config(target_modules=["0"], feedforward_modules=[], init_ia3_weights=False)
    model, x = peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(4, 4)), config), torch.randn(2, 4)
    assert_same(Compiler()(model)(x), model(x))
