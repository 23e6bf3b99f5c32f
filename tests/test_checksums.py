"""A checksum shows writes that no version counts."""

import pytest
import torch

from dynamo_subclass_fix.torch_api.checksums import Checksum

LAYOUTS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.t(),
    "every other column": lambda x: x[:, ::2],
    "at an odd offset": lambda x: x.view(-1)[3 : 3 + 7 * (x.numel() // 8)].view(7, -1),
}
WRITES = {
    "first item": lambda x: x[0, 0].add_(1),
    "last item": lambda x: x[-1, -1].add_(1),
    "all signs": lambda x: x.neg_(),
    "rows swapped": lambda x: x[:2].copy_(x[:2].flip(0)),
    "columns swapped": lambda x: x[:, :2].copy_(x[:, :2].flip(1)),
}


@pytest.mark.parametrize("rows", [4, 512])
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.float64, torch.complex64], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_each_write_shows(layout, dtype, rows):
    torch.manual_seed(0)
    tensor = layout(torch.randint(1, 100, (rows, 256)).to(dtype))
    for name, write in WRITES.items():
        before = Checksum(tensor)
        assert before.matches(tensor)
        write(tensor.data)
        assert not before.matches(tensor), name


def test_nan_is_no_change():
    tensor = torch.full((3,), torch.nan, requires_grad=True)
    assert Checksum(tensor).matches(tensor)
