"""On some CPUs, a 4-bit layer repacks its weight at its first evaluation."""

import pytest
import torch
from qlora_models import four_bit, twins

from harness import Compiler, assert_same

pytest.importorskip("bitsandbytes", minversion="0.49")


@pytest.mark.parametrize("double_quant", [False, True])
def test_evaluation_repacks_the_weight_as_in_eager(double_quant):
    eager, layer = twins(double_quant=double_quant)
    for twin in (eager, layer):
        twin.eval().support_avx512bf16_for_cpu = True
    compiler, x = Compiler(), torch.randn(2, 64)
    compiled = compiler(layer)
    with torch.no_grad():
        assert_same([compiled(x), compiled(x)], [eager(x), eager(x)])
    assert torch.equal(layer.weight.data, eager.weight.data)
    assert len(compiler.graphs) == 1


def test_weight_that_cannot_be_repacked_raises_as_in_eager():
    layer = four_bit(torch.nn.Linear(64, 2)).eval()
    layer.support_avx512bf16_for_cpu = True
    for forward in (Compiler(fullgraph=False)(layer), layer):
        with pytest.raises(AssertionError, match="N must be divisible"):
            forward(torch.randn(2, 64))
