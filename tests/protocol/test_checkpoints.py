import io
import pickle
from pathlib import Path

import pytest
import torch
from wrapper_classes import Cooked, Doubled, Int8, Recipe, Rounding, int8

from dynamo_subclass_fix.protocol import checkpoints
from harness import assert_same, needs_torch


def stored_tensors():
    """What the files in checkpoints/ hold. They are never rewritten: a new format gets new files."""
    codes, scale = torch.arange(6, dtype=torch.int8).view(2, 3), torch.tensor([[0.5], [2.0]])
    parameter = torch.nn.Parameter(Doubled(torch.arange(6.0).view(2, 3).t(), "trained"))
    parameter.note = "kept"
    return {
        "frozen": Int8(codes, scale, gain=3).half(),
        "parameter": parameter,
        "nested": Cooked(Int8(codes, scale, torch.ones(2, 1)), Recipe(4, Rounding.DOWN)),
    }


def assert_is_the_stored(loaded):
    expected = stored_tensors()
    assert_same(loaded, expected)
    for name, tensor in loaded.items():
        assert (tensor.shape, tensor.stride()) == (expected[name].shape, expected[name].stride())
        assert torch.equal(tensor.dense(), expected[name].dense())


@pytest.mark.parametrize("name", ["format1-torch2.4.pt", "format1-torch2.16.pt"])
def test_checkpoints_from_other_releases_load(name):
    assert_is_the_stored(torch.load(Path(__file__).parent / "checkpoints" / name, weights_only=True))


@pytest.mark.parametrize("is_zip", [True, False])
def test_save_and_load(is_zip):
    file = io.BytesIO()
    torch.save(stored_tensors(), file, _use_new_zipfile_serialization=is_zip)
    assert_is_the_stored(torch.load(io.BytesIO(file.getvalue()), weights_only=is_zip))
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=is_zip, map_location="meta")["nested"].is_meta


def test_pickle():
    assert_is_the_stored(pickle.loads(pickle.dumps(stored_tensors())))


def test_a_field_added_since_takes_its_default_and_a_removed_one_is_named():
    _, (cls, state) = int8().__reduce_ex__(2)
    del state["fields"]["gain"]
    assert checkpoints.rebuild(cls, state).gain == 1
    state["fields"]["retired"] = 1
    with pytest.raises(TypeError, match=r"does not fit the class.*'retired'"):
        checkpoints.rebuild(cls, state)


def test_a_later_format_is_refused():
    _, (cls, state) = int8().__reduce_ex__(2)
    with pytest.raises(RuntimeError, match=r"saved in format 2.*Upgrade"):
        checkpoints.rebuild(cls, {**state, "format": 2})


class Calling:
    def __init__(self, function, *args):
        self.reduced = function, args

    def __reduce__(self):
        return self.reduced


def reloaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_a_file_cannot_call_the_constructor_of_a_record():
    with pytest.raises(pickle.UnpicklingError, match="the file calls Recipe"):
        reloaded(Calling(Recipe, 4, Rounding.DOWN))


def test_a_record_still_loads_as_its_own_class():
    loaded = reloaded(recipe := Recipe(4, Rounding.DOWN))
    assert (type(loaded), loaded) == (Recipe, recipe)


@pytest.mark.parametrize("name", ["dense", "data", "__class__"])
def test_a_stored_attribute_cannot_hide_one_of_the_class(name):
    _, (cls, state) = int8().__reduce_ex__(2)
    with pytest.raises(ValueError, match="would hide"):
        reloaded(Calling(checkpoints.rebuild, cls, {**state, "attributes": {name: 1}}))


def test_a_shape_that_contradicts_the_fields_is_refused():
    _, (cls, state) = int8().__reduce_ex__(2)
    with pytest.raises(ValueError, match=r"shape \(300, 4\), which its fields contradict"):
        reloaded(Calling(checkpoints.rebuild, cls, {**state, "shape": (300, 4)}))


@needs_torch(2, 6, "an entry cannot have a name of its own")
def test_a_class_stays_loadable_after_the_user_has_allowed_it_for_a_while():
    with torch.serialization.safe_globals([Int8]):
        reloaded(int8())
    assert type(reloaded(int8())) is Int8
