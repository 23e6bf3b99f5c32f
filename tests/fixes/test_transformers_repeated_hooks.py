import contextlib

import pytest
import torch
from qlora_models import base_model

import dynamo_subclass_fix

pytest.importorskip("transformers")


@pytest.mark.parametrize("calls", ["+", "+-", "++-", "++--", "+-+", "+++-+"])
def test_embedding_requires_a_gradient_exactly_when_it_would_without_the_patch(calls):
    def requires_grad(context):
        with context:
            model = base_model(None, layers=0).requires_grad_(False)
            for call in calls:
                model.enable_input_require_grads() if call == "+" else model.disable_input_require_grads()
            return model.get_input_embeddings()(torch.tensor([1])).requires_grad

    assert requires_grad(contextlib.nullcontext()) == requires_grad(dynamo_subclass_fix.disabled())
