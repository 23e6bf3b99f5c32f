import logging

import pytest
import torch
from qlora_models import base_model, batch
from wrapper_classes import ByRows, by_rows, nested

import dynamo_subclass_fix
from harness import assert_same, needs_torch

transformers = pytest.importorskip("transformers")
pytestmark = needs_torch(2, 4, "there is no TraceableTensor")


def converted(factory=by_rows, **settings):
    return dynamo_subclass_fix.convert_weights(base_model(None, **settings).eval(), factory)


@pytest.fixture
def complaints():
    handler = logging.Handler(logging.WARNING)
    handler.emit = (records := []).append
    logging.getLogger("transformers").addHandler(handler)
    yield records
    logging.getLogger("transformers").removeHandler(handler)


@pytest.mark.parametrize(("factory", "is_tied", "size"), [(by_rows, True, "1GB"), (nested, False, "10KB")])
def test_model_comes_back_whole(tmp_path, complaints, factory, is_tied, size):
    saved = converted(factory, tie_word_embeddings=is_tied, attention_bias=True)
    saved.save_pretrained(tmp_path, max_shard_size=size)
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".safetensors"}
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same(dict(model.state_dict()), dict(saved.state_dict()))
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_tied
    assert [record.getMessage() for record in complaints] == []
    assert torch.equal(model(**batch()).logits, saved(**batch()).logits)


def test_base_model_loads_in_another_dtype(tmp_path):
    converted().save_pretrained(tmp_path)
    model = transformers.AutoModel.from_pretrained(tmp_path, torch_dtype=torch.bfloat16, device_map={"": "cpu"})
    weight = model.layers[0].mlp.up_proj.weight
    assert (type(weight), weight.dtype, weight.codes.dtype) == (ByRows, torch.bfloat16, torch.int8)


def test_weight_of_another_shape_is_refused(tmp_path):
    converted().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"gate_proj.weight` has the shape|down_proj.weight` has the shape"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, intermediate_size=32)


def test_each_file_of_a_sharded_model_loads_by_itself(tmp_path):
    from safetensors.torch import load_file

    saved, state = converted(), {}
    saved.save_pretrained(tmp_path, max_shard_size="3KB")
    for path in tmp_path.glob("*.safetensors"):
        state.update(load_file(path))
    assert_same({key: state[key] for key in saved.state_dict()}, dict(saved.state_dict()))


def test_weights_that_the_model_lacks_are_reported(tmp_path):
    converted(layers=2).save_pretrained(tmp_path)
    _, info = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, num_hidden_layers=1, output_loading_info=True)
    assert "model.layers.1.mlp.up_proj.weight.__traceable__" in info["unexpected_keys"]


def test_offloading_to_disk_is_refused(tmp_path):
    converted().save_pretrained(tmp_path)
    places = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    with pytest.raises(ValueError, match="`model.layers` has a TraceableTensor"):
        transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, device_map={**places, "model.layers": "disk"}, offload_folder=tmp_path / "offloaded"
        )
