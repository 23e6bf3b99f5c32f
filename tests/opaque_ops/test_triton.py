import pytest
import torch

from dynamo_subclass_fix import opaque
from harness import needs_torch

tl = pytest.importorskip("triton.language")
triton = pytest.importorskip("triton")
pytestmark = [pytest.mark.usefixtures("patches_off"), needs_torch(2, 4, "Triton's interpreter needs a GPU")]


def square_rows(source, target, row_stride, width, block: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, block)
    values = tl.load(source + row * row_stride + columns, mask=columns < width)
    tl.store(target + row * width + columns, values * values, mask=columns < width)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.inductor)], indirect=True)
def test_interpreted_triton_kernel(monkeypatch, same_as_eager):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    kernel = triton.jit(square_rows)

    @opaque(mutates=("out",))
    def square_into(out, x):
        kernel[(x.shape[0],)](x, out, x.stride(0), x.shape[1], block=triton.next_power_of_2(x.shape[1]))

    @opaque(like=lambda x: x.new_empty(x.shape))
    def square(x):
        out = x.new_empty(x.shape)
        square_into(out, x)
        return out

    x = torch.randn(3, 7)
    assert torch.equal(square(x[:, :5]), x[:, :5].square())
    same_as_eager(lambda out, x: square_into(out, square(x[:, :5])), torch.zeros(3, 5), x)
