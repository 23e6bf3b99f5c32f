"""A 4-bit layer casts its bias to the dtype of its input."""

import importlib

import pytest
import torch
from qlora_models import twins
from torch.utils.checkpoint import checkpoint

from harness import Compiler, assert_same

pytest.importorskip("bitsandbytes", minversion="0.46")
MATMUL_STORES_DTYPE = importlib.import_module("dynamo_subclass_fix.fixes.bitsandbytes.old_releases").MATMUL_STORES_DTYPE


def test_cast_bias_is_trained_inside_a_checkpoint():
    def step(layer):
        return checkpoint(layer, x, use_reentrant=False).float().square().sum()

    eager, layer = twins()
    if MATMUL_STORES_DTYPE:  # A store that changes it cannot be traced there.
        layer.weight.quant_state.dtype = torch.bfloat16
    x = torch.randn(2, 64, dtype=torch.bfloat16, requires_grad=True)
    Compiler()(step)(layer).backward()
    step(eager).backward()
    assert_same(layer.bias.grad, eager.bias.grad)


def test_bias_that_is_read_before_the_cast_breaks_the_graph():
    def program(layer):
        return layer.bias * 2, layer(x)

    x = torch.randn(2, 64, dtype=torch.bfloat16)
    eager, layer = twins()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="Convert the bias to"):
        Compiler()(program)(layer)
    assert_same(Compiler(fullgraph=False)(program)(layer), program(eager))
