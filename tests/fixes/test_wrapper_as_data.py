import pytest
import torch

from dynamo_subclass_fix import TraceableTensor
from harness import Compiler, needs_torch

pytestmark = needs_torch(2, 4, "the patch is not available")


class Halved(TraceableTensor):
    codes: torch.Tensor

    def dense(self):
        return self.codes * 0.5


class Weight(torch.nn.Parameter):
    pass


def wrapper(value=1):
    return Halved(torch.full((2,), value, dtype=torch.int8))


def assign(tensor, data):
    tensor.data = data


@pytest.mark.parametrize("make", [torch.clone, torch.nn.Parameter, Weight])
@pytest.mark.parametrize("compiled", [False, True])
def test_assignment_raises_and_leaves_the_tensor_whole(make, compiled):
    tensor = make(torch.ones(2))
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        (Compiler(fullgraph=False)(assign) if compiled else assign)(tensor, wrapper())
    assert tensor.tolist() == [1, 1]


def test_wrapper_still_takes_a_wrapper():
    tensor = wrapper()
    tensor.data = wrapper(4)
    assert tensor.dense().tolist() == [2, 2]


def test_module_can_still_be_converted_to_wrappers():
    layer = torch.nn.LayerNorm(2).requires_grad_(False)._apply(lambda _: wrapper())
    assert type(layer.weight) is Halved
