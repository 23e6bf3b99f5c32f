"""Models that transformers quantises as it loads them, on bitsandbytes' CUDA kernels."""

import functools
import os

import pytest
import torch
from qlora_models import batch, loaded_on_gpu, with_adapters

bnb = pytest.importorskip("bitsandbytes")
pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:MatMul8bitLt")

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
FP4 = {"load_in_4bit": True}
BFLOAT16 = {**NF4, "bnb_4bit_compute_dtype": torch.bfloat16}
INT8 = {"load_in_8bit": True, "llm_int8_threshold": 2.0}  # Low enough for there to be outliers.
INT8_WITHOUT_OUTLIERS = {"load_in_8bit": True, "llm_int8_threshold": 0.0}
FEW = {"target_modules": ["q_proj", "down_proj"]}


def on_gpu(inputs):
    return {name: value.cuda() for name, value in inputs.items()}


def assert_near(got, want, tolerance):
    """By each tensor's norm, so that small gradients count too."""
    errors = [((a.float() - b.float()).norm() / b.float().norm()).item() for a, b in zip(got, want)]
    assert len(got) == len(want)
    assert all(error <= tolerance for error in errors), errors


def training_results(model, forward, autocast):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, results = torch.optim.SGD(trained, lr=0.1), []
    for seed in range(4):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = forward(**on_gpu(batch(seed))).loss
        loss.backward()
        optimizer.step()
        results += [loss.detach().clone(), *(parameter.grad.clone() for parameter in trained)]
    return results


def skip_if_unpatched(quantisation):
    if "load_in_8bit" in quantisation:
        pytest.importorskip("bitsandbytes", minversion="0.45")


@pytest.mark.parametrize(
    ("quantisation", "checkpointing", "tolerance"),
    [
        pytest.param(NF4, False, 1e-3, id="nf4"),
        pytest.param(FP4, True, 1e-3, id="fp4-checkpointing"),
        # These round activations coarsely, so a last-bit difference before the rounding shows.
        pytest.param(BFLOAT16, True, 5e-2, id="nf4-bfloat16-checkpointing"),
        pytest.param(INT8, False, 5e-2, id="int8"),
        pytest.param(INT8_WITHOUT_OUTLIERS, True, 5e-2, id="int8-no-outliers-checkpointing"),
    ],
)
def test_training_is_one_graph(settings, quantisation, checkpointing, tolerance, replays, captures):
    skip_if_unpatched(quantisation)
    reference, model = (with_adapters(loaded_on_gpu(quantisation), checkpointing, **FEW) for _ in range(2))
    autocast = quantisation is BFLOAT16
    got = training_results(model, torch.compile(model, fullgraph=True, **settings), autocast)
    assert_near(got, training_results(reference, reference, autocast), tolerance)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    if captures and quantisation is not INT8 and not bnb.__version__.startswith("0.43."):
        assert replays


@pytest.mark.parametrize(
    ("quantisation", "tolerance"), [pytest.param(NF4, 1e-3, id="nf4"), pytest.param(INT8, 5e-2, id="int8")]
)
def test_generated_tokens_share_one_graph(settings, quantisation, tolerance):
    def logits(model):
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
        prompt = batch()["input_ids"][:1].cuda()
        return model.generate(prompt, max_new_tokens=6, cache_implementation="static", **options).logits

    skip_if_unpatched(quantisation)
    reference, model = (loaded_on_gpu(quantisation, use_cache=True) for _ in range(2))
    reference.generation_config.disable_compile = model.generation_config.disable_compile = True
    eager, compiled = model.forward, torch.compile(model.forward, fullgraph=True, **settings)

    @functools.wraps(eager)
    def forward(**inputs):  # The prompt's pass may allocate the cache, which must not be a CUDA graph's memory.
        return (compiled if inputs["input_ids"].shape[1] == 1 else eager)(**inputs)

    model.forward = forward
    assert_near(logits(model), logits(reference), tolerance)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


def test_dora(settings):
    pytest.importorskip("peft", minversion="0.18")
    reference, model = (with_adapters(loaded_on_gpu(NF4), True, use_dora=True, **FEW) for _ in range(2))
    got = training_results(model, torch.compile(model, fullgraph=True, **settings), autocast=False)
    assert_near(got, training_results(reference, reference, autocast=False), 1e-3)


@pytest.mark.filterwarnings("ignore:Merge lora module")
def test_adapters_merge_into_weights_that_were_compiled(settings):
    model, ids = with_adapters(loaded_on_gpu(NF4), **FEW).eval(), batch()["input_ids"].cuda()
    compiled = torch.compile(model, fullgraph=True, **settings)
    with torch.no_grad():
        for change in (model.merge_adapter, model.unmerge_adapter, model.merge_adapter):
            change()
            for _ in range(3):
                assert_near([compiled(ids).logits], [model(ids).logits], 1e-3)


def test_trainer_with_bfloat16_and_an_8_bit_optimiser(tmp_path, monkeypatch):
    accelerate = pytest.importorskip("accelerate")
    monkeypatch.setattr("os.environ", os.environ.copy())  # Trainer passes its settings on through it.
    rows = [{name: value[0] for name, value in batch(seed).items()} for seed in range(8)]

    def loss(**settings):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        recipe = {
            "optim": "adamw_bnb_8bit",
            "learning_rate": 0.01,
            "bf16": True,
            "tf32": False,
            "gradient_checkpointing": True,
        }
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
        arguments = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=2, max_steps=4, **recipe, **quiet, **settings
        )
        model = with_adapters(loaded_on_gpu(BFLOAT16), checkpointing=True, **FEW)
        return transformers.Trainer(model, arguments, train_dataset=rows).train().training_loss

    assert loss() == pytest.approx(loss(torch_compile=True), rel=1e-3)
    counters = torch._dynamo.utils.counters
    assert (counters["stats"]["unique_graphs"], dict(counters["graph_break"])) == (1, {})
