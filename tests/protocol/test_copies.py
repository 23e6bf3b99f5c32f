import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from wrapper_classes import Doubled, Int8, doubled, int8

from dynamo_subclass_fix import TraceableTensor
from harness import assert_same


def layer_with(weight):
    layer = nn.Linear(4, 3, bias=False)
    layer.weight = nn.Parameter(weight)
    return layer


def test_to_converts_what_has_the_outer_dtype():
    weight = int8(gain=2).to(torch.float64)
    assert (type(weight), weight.gain) == (Int8, 2)
    assert (weight.dtype, weight.codes.dtype, weight.scale.dtype) == (torch.float64, torch.int8, torch.float64)
    assert weight.to(torch.float64) is weight
    assert {tensor.device.type for tensor in (weight.to("meta"), weight.to("meta").codes)} == {"meta"}


def test_to_works_when_dense_fixes_its_dtype():
    class Fixed(TraceableTensor):
        codes: torch.Tensor

        def dense(self):
            return self.codes.float()

    half = Fixed(torch.ones(2, dtype=torch.int8)).half()
    assert (type(half), half.dense().dtype, (half + 1).dtype, half.clone().dtype) == (Fixed, *[torch.float16] * 3)


def test_memory_formats():
    transposed = doubled().t()
    assert (transposed.clone().stride(), transposed.contiguous().dense().stride()) == ((1, 4), (3, 1))
    images = doubled(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert images.dense().is_contiguous(memory_format=torch.channels_last)


def test_a_module_converts_its_weight_and_gradient():
    layer = layer_with(int8())
    parameter = layer.weight
    layer(torch.ones(4)).sum().backward()
    layer.to("cpu").double()
    assert layer.weight is parameter
    assert (type(parameter), parameter.scale.dtype, parameter.grad.dtype) == (Int8, torch.float64, torch.float64)
    assert isinstance(parameter, nn.Parameter)


def test_deepcopy_keeps_state_and_sharing():
    layer = layer_with(int8())
    layer.tied = layer.weight
    layer.other = layer.weight.replace(gain=2)
    layer.weight.note = ["mine"]
    layer(torch.ones(4)).sum().backward()
    twin = copy.deepcopy(layer)
    assert_same(
        [twin.weight, twin.tied, twin.other, twin.weight.grad], [layer.weight] * 2 + [layer.other, layer.weight.grad]
    )
    assert twin.weight.codes.data_ptr() != layer.weight.codes.data_ptr()


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict(assign):
    source, target = layer_with(int8()), layer_with(int8())
    target.load_state_dict(source.state_dict(), assign=assign)
    assert_same(target.weight, source.weight)


def test_dense_and_wrapped_checkpoints_cross_load():
    plain, wrapped = nn.Linear(4, 3, bias=False), layer_with(doubled())
    wrapped.load_state_dict(plain.state_dict())
    assert_close(wrapped.weight.dense(), plain.weight)
    frozen = layer_with(int8())
    plain.load_state_dict(frozen.state_dict())
    assert_close(plain.weight, frozen.weight.dense())


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"gain": 2}, "`gain` is 1 in the target and 2"), ({"zero_point": torch.ones(3, 1)}, "`zero_point` is None")],
)
def test_copy_between_unlike_tensors_names_the_field_and_changes_nothing(fields, message):
    target = int8()
    before = target.dense()
    with pytest.raises(RuntimeError, match=message):
        target.copy_(int8(**fields))
    assert torch.equal(target.dense(), before)


def test_copy_between_unlike_tensors_goes_through_assign():
    target, source = doubled(), Doubled(torch.ones(4), "other")
    target.copy_(source)
    assert (target.label, target.dense().unique().item()) == ("", 2)


def test_copy_reads_every_field_before_it_writes_one():
    target = Int8(torch.ones(2), torch.full((2,), 3.0))
    target.copy_(target.replace(codes=target.scale, scale=target.codes))
    assert (target.codes.tolist(), target.scale.tolist()) == ([3, 3], [1, 1])
