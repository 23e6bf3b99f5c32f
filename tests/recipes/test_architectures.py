"""QLoRA on architectures other than Llama, with checkpointing and their default dropout."""

import architectures
import pytest
import torch
from qlora_models import train

from dynamo_subclass_fix import watch
from harness import assert_same, needs_torch

pytest.importorskip("bitsandbytes", minversion="0.46")
pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
pytestmark = needs_torch(2, 6, "only Llama, Qwen2 and Mistral are supported")

#: Each of these needs a patch that Llama does not.
IN_CI = ("Mistral", "OPT", "Qwen2-MoE", "BERT classifier", "T5")
ROUTES_IN_PYTHON = ("Mixtral", "Qwen2-MoE") if transformers.__version__.startswith("4.") else ()


def train_both_ways(name, **settings):
    reference, model = (architectures.build(name, **settings) for _ in range(2))
    torch.manual_seed(2)
    expected = train(reference, reference, architectures.batches(name)), torch.rand(2)
    torch.manual_seed(2)
    with watch() as report:
        history = train(model, torch.compile(model, backend="aot_eager"), architectures.batches(name))
    assert_same((history, torch.rand(2)), expected)
    return report


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in IN_CI else pytest.mark.slow) for name in architectures.ARCHITECTURES],
)
def test_training_is_one_graph_but_for_routing_in_python(name):
    report = train_both_ways(name)
    if name in ROUTES_IN_PYTHON:
        assert [found.cause for found in report.breaks if found.follows is None] == ["expert-routing"], report
    else:
        assert report.one_graph, report


def test_layers_that_are_really_dropped_break_the_graph_and_are_eagers():
    report = train_both_ways("OPT", checkpointing=False, layerdrop=1e-9)
    assert [found.cause for found in report.breaks if found.follows is None] == ["layer-drop"], report
    assert "set each `layerdrop`" in report.breaks[0].advice
