import json
import sys

import pytest
import torch
from torch import nn
from wrapper_classes import FORMATS, ByRows, Cooked, Int8, Recipe, Rounding, by_rows, int8

import dynamo_subclass_fix
from harness import ROOT, assert_same, needs_torch

files = pytest.importorskip("safetensors.torch")
pytestmark = needs_torch(2, 4, "there is no TraceableTensor")
STORED = ROOT / "tests" / "protocol" / "format_1.safetensors"


def every_kind():
    values = torch.linspace(-0.2, 0.2, 32).view(4, 8)
    cooked = Cooked(values.t(), Recipe(3, Rounding.DOWN), block=(4,), storage_dtype=torch.uint8)
    cooked.note = {"range": [0.5, float("inf")], 3: b"\x00", "on": torch.device("cpu")}
    return {**{name: make(values) for name, make in FORMATS.items()}, "cooked": cooked, "plain": values}


def tied_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 4), nn.Linear(4, 6))
    model[2].weight = model[0].weight
    return model


def flat(entries):
    with dynamo_subclass_fix.disabled():
        return files.load(entries)


def test_every_kind_of_field_comes_back(tmp_path):
    files.save_file(every_kind(), tmp_path / "file")
    assert_same(files.load_file(tmp_path / "file"), every_kind())
    assert_same(files.load(files.save(every_kind())), every_kind())


def test_file_of_the_first_format_loads():
    assert_same(files.load_file(STORED), every_kind())


def test_tied_weights_and_shared_fields_are_stored_once():
    weight = int8()
    data = files.save({"a": weight, "b": weight.detach(), "c": weight.replace(gain=2)})
    assert [key for key in sorted(flat(data)) if not key.endswith("__")] == ["a.codes", "a.scale"]
    loaded = files.load(data)
    assert (loaded["a"] is loaded["b"], loaded["c"].codes is loaded["a"].codes, loaded["c"].gain) == (True, True, 2)


@pytest.mark.parametrize("is_converted", [False, True])
def test_model_loads_whole(tmp_path, is_converted):
    saved, model = dynamo_subclass_fix.convert_weights(tied_model(), by_rows), tied_model()
    files.save_model(saved, tmp_path / "file")
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    files.load_model(dynamo_subclass_fix.convert_weights(model, by_rows) if is_converted else model, tmp_path / "file")
    assert type(model[0].weight) is ByRows
    assert model[0].weight is model[2].weight
    assert_same(dict(model.state_dict()), dict(saved.state_dict()))


def edited(change):
    entries = flat(files.save({"w": int8()}))
    description = json.loads(bytes(entries["w.__traceable__"].tolist()))
    change(description, entries)
    return files.save({**entries, "w.__traceable__": as_bytes(json.dumps(description))})


def as_bytes(text):
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


DAMAGE = {
    "unknown class": (lambda text, _: text.update({"class": "this.Zen"}), "no TraceableTensor is named 'this.Zen'"),
    "other class": (lambda text, _: text.update({"class": "torch.Tensor"}), "no TraceableTensor is named"),
    "later format": (lambda text, _: text.update(format=2), "Upgrade"),
    "lost field": (lambda _, entries: entries.pop("w.codes"), "damaged.*w.codes"),
    "other shape": (lambda _, entries: entries.update({"w.codes": torch.ones(3, 9)}), "which its fields contradict"),
    "foreign object": (lambda text, _: text["metadata"].update(gain=["object", ["Popen", {}]]), "annotations allow"),
    "hidden method": (lambda text, _: text["attributes"].update(dense=1), "would hide"),
}


@pytest.mark.parametrize(("change", "message"), DAMAGE.values(), ids=DAMAGE)
def test_damage_is_named_and_imports_nothing(change, message):
    data = edited(change)
    with pytest.raises(ValueError, match=f"dynamo_subclass_fix: .*`w`.*{message}"):
        files.load(data)
    assert "this" not in sys.modules


def test_description_that_is_no_json_is_named():
    with pytest.raises(ValueError, match="`w` in the data is damaged"):
        files.load(files.save({"w.__traceable__": as_bytes("{")}))


def test_what_needs_pickle_is_refused_before_the_file_is_touched(tmp_path):
    weight = int8()
    weight.history = range(3)
    with pytest.raises(TypeError, match="`w.history` holds a range"):
        files.save_file({"w": weight}, tmp_path / "file")
    with pytest.raises(ValueError, match="needs the key `w.scale`"):
        files.save_file({"w": int8(), "w.scale": torch.ones(1)}, tmp_path / "file")
    assert not (tmp_path / "file").exists()


def test_without_the_patch_the_error_names_it():
    with dynamo_subclass_fix.disabled(), pytest.raises(TypeError, match=f"{Int8.__name__} only with the patch"):
        files.save({"w": int8()})


def test_dense_tied_file_loads_into_a_converted_model(tmp_path):
    files.save_model(tied_model(), tmp_path / "file")
    model = dynamo_subclass_fix.convert_weights(tied_model(), by_rows)
    model[2].weight.zero_()
    files.load_model(model, tmp_path / "file")
    torch.testing.assert_close(model[2].weight.dense(), tied_model()[2].weight.detach(), rtol=0, atol=0.02)


def test_loading_ties_nothing_and_a_failure_converts_nothing(tmp_path):
    files.save_model(dynamo_subclass_fix.convert_weights(tied_model(), by_rows), tmp_path / "file")
    untied, wider = (nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 4), nn.Linear(4, rows)) for rows in (6, 7))
    files.load_model(untied, tmp_path / "file")
    assert untied[0].weight.codes.data_ptr() != untied[2].weight.codes.data_ptr()
    with pytest.raises(RuntimeError, match="size mismatch"):
        files.load_model(wider, tmp_path / "file")
    assert {type(weight) for weight in wider.parameters()} == {nn.Parameter}
