"""What `explain` says of real models when a single patch is off."""

import contextlib

import architectures
import pytest
import torch
from qlora_models import train

import dynamo_subclass_fix
from dynamo_subclass_fix.diagnosis.report import Report
from harness import needs_torch

pytest.importorskip("bitsandbytes", minversion="0.46")
pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
pytestmark = [needs_torch(2, 6, "these models are not supported"), pytest.mark.filterwarnings("ignore")]

IS_NEW = not transformers.__version__.startswith("4.")
CASES = [
    ("Llama", "peft-forward-hooks"),
    ("BERT classifier", "transformers-problem-type"),
    *([("Llama", "transformers-idioms")] if IS_NEW else [("OPT", "transformers-layer-drop")]),
    pytest.param("Llama", "bitsandbytes-compute-dtype", marks=pytest.mark.slow),
    pytest.param("T5", "transformers-input-gradients", marks=pytest.mark.slow),
    pytest.param("Llama", "hub-kernels-checkpointing", marks=pytest.mark.slow),
    pytest.param("Qwen2-MoE", "peft-target-parameters", marks=pytest.mark.slow),
]


@pytest.mark.parametrize(("name", "patch"), CASES)
def test_first_finding_names_the_patch_and_no_advice_is_beyond_the_user(name, patch):
    model = architectures.build(name)
    if next(entry for entry in dynamo_subclass_fix.status() if entry.name == patch).state != "applied":
        pytest.skip(f"{patch} is not on for these releases")
    # Some of these crash without their patch, which the report must explain too.
    with (
        dynamo_subclass_fix.disabled(patch, "peft-dora"),
        dynamo_subclass_fix.watch() as report,
        contextlib.suppress(torch._dynamo.exc.TorchDynamoException),
    ):
        train(model, torch.compile(model, backend="eager"), architectures.batches(name))
    findings = [*report.breaks, *(each for each in report.fallbacks if each.cause == "error"), *report.recompiles]
    assert findings[0].advice.startswith(f"Run with the patch `{patch}`, now off"), report
    advice = " ".join(each.advice for each in (*report.breaks, *report.fallbacks))
    assert [word for word in ("opaque", "peft-dora", "bug in the compiler") if word in advice] == [], report
    causes = {found.place for found in report.breaks if found.follows is None}
    assert {found.follows for found in report.breaks} <= {None, *causes}
    assert Report.from_dict(report.to_dict()) == report
