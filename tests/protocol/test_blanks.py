import pytest
import torch
from torch import nn
from torch.testing import assert_close
from wrapper_classes import FORMATS, ByRows, by_rows, doubled, int8, nibbles

from harness import Compiler, assert_same

BLANKS = {
    "empty_like": torch.empty_like,
    "zeros_like": torch.zeros_like,
    "new_empty": lambda w, **options: w.new_empty(w.shape, **options),
    "new_zeros": lambda w, **options: w.new_zeros(*w.shape, **options),
}


@pytest.mark.parametrize("blank", BLANKS.values(), ids=BLANKS)
def test_blank_keeps_the_class_unless_a_dtype_is_named_or_it_is_trained(blank):
    weight, trained = int8(gain=3), nn.Parameter(doubled())
    assert (type(blank(weight)), blank(weight).gain, blank(weight).codes is weight.codes) == (type(weight), 3, False)
    assert blank(weight, device="meta").codes.is_meta
    plain = [blank(weight, dtype=torch.float32), blank(trained), blank(trained.data)]
    assert set(map(type, plain)) == {torch.Tensor}


@pytest.mark.parametrize("make", [by_rows, nibbles])
def test_zeros_are_zeros_compiled_or_not(make):
    weight = make(torch.rand(3, 4))
    assert_close(torch.zeros_like(weight) + 0, torch.zeros(3, 4))
    assert_same(Compiler()(lambda w: torch.zeros_like(w))(weight), torch.zeros_like(weight))


def test_torchs_own_kernels_get_plain_room():
    assert set(nn.functional.dropout(by_rows(torch.ones(8, 8)), 0.5).round().flatten().tolist()) == {0, 2}
    assert type(int8().new_zeros(2, 4)) is torch.Tensor


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("make", FORMATS.values(), ids=FORMATS)
def test_model_built_on_meta_keeps_the_class(make, is_trained):
    def build():
        layer = nn.Linear(8, 4)
        layer.weight = nn.Parameter(make(layer.weight.detach()), is_trained)
        return layer

    with torch.device("meta"):
        layer = build()
    layer.to_empty(device="cpu").load_state_dict((saved := build()).state_dict())
    assert_same(layer.weight, saved.weight)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((-1, {"codes": 0}), "must be 0 for the rows"),
        ((0, ["codes"]), "a dimension for each"),
        ((0, {"x": 0}), "among"),
    ],
)
def test_bad_declaration_of_sharding_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ByRows.shard_along(*arguments)


def test_program_gets_no_slice_from_a_declaration():
    with pytest.raises(NotImplementedError, match="no rule for the view aten.slice"):
        by_rows(torch.ones(4, 4))[:2]
