"""Whole QLoRA programs on the real transformers, peft and bitsandbytes."""

import functools
import os
import sys

import pytest
import torch
import torch.distributed as dist
from qlora_models import base_model, batch, four_bit, train, with_adapters
from torch._dynamo.testing import CompileCounterWithBackend

import dynamo_subclass_fix
from harness import Compiler, assert_same, run_python, slow_except_on

bnb = pytest.importorskip("bitsandbytes", minversion="0.46")
peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

# Tracing takes time for each adapter, so only the first test has all seven.
FEW = {"target_modules": ["q_proj", "down_proj"]}
double_quantised = functools.partial(four_bit, double_quant=True)


def assert_trains_as_eager(build, batches=None, graphs=1, **settings):
    batches = batches or [batch(seed) for seed in range(2)]
    reference, model, compiler = build(), build(), Compiler(**settings)
    torch.manual_seed(2)
    expected = train(reference, reference, batches)
    torch.manual_seed(2)
    assert_same(train(model, compiler(model), batches), expected)
    assert len(compiler.graphs) == graphs
    assert not torch._dynamo.utils.counters["graph_break"]


def test_training_is_one_graph_without_being_told_to():
    assert_trains_as_eager(lambda: with_adapters(base_model()), fullgraph=False)


def test_model_from_before_the_patches_with_checkpointing_and_double_quantisation():
    def build():
        with dynamo_subclass_fix.disabled():
            return with_adapters(base_model(double_quantised), checkpointing=True, **FEW)

    assert_trains_as_eager(build)


def test_eager_training_is_the_same_bit_for_bit_with_the_patches_and_after_them():
    def build():
        return with_adapters(base_model(double_quantised), checkpointing=True)

    patched, built_while_patched = build(), build()
    got = train(patched, patched, [batch(0), batch(1)])
    with dynamo_subclass_fix.disabled():
        for model in (build(), built_while_patched):
            torch.testing.assert_close(train(model, model, [batch(0), batch(1)]), got, rtol=0, atol=0)


def test_qwen2_with_trained_biases_and_dropout():
    assert_trains_as_eager(lambda: with_adapters(base_model(architecture="qwen2"), bias="all", lora_dropout=0.3, **FEW))


def test_dora_with_checkpointing():
    pytest.importorskip("peft", minversion="0.18")  # Earlier ones dequantise on a GPU.
    assert_trains_as_eager(lambda: with_adapters(base_model(), True, use_dora=True, target_modules=["down_proj"]))


@pytest.mark.slow
def test_mistral_with_checkpointing_and_dropout():
    assert_trains_as_eager(lambda: with_adapters(base_model(architecture="mistral"), True, lora_dropout=0.3, **FEW))


@pytest.mark.slow
def test_trained_head_with_checkpointing():
    assert_trains_as_eager(lambda: with_adapters(base_model(), True, modules_to_save=["lm_head"], **FEW))


@slow_except_on(2, 6)
@pytest.mark.inductor
def test_training_under_inductor():
    assert_trains_as_eager(lambda: with_adapters(base_model(double_quantised), True, **FEW), backend="inductor")


@pytest.mark.slow
def test_changing_lengths_compile_once_more():
    batches = [batch(seed, tokens) for seed, tokens in enumerate([8, 11, 6, 19])]
    assert_trains_as_eager(lambda: with_adapters(base_model(), **FEW), batches, graphs=2)


@pytest.mark.slow
def test_evaluation_between_steps_has_one_graph_of_its_own():
    def alternate(model, forward):
        results = []
        for seed in range(2):
            results.append(train(model.train(), forward, [batch(seed)]))
            model.eval()
            with torch.no_grad():
                results.append(forward(**batch(seed)).logits)
        return results

    reference, model = (with_adapters(base_model(), checkpointing=True, **FEW) for _ in range(2))
    compiler = Compiler()
    assert_same(alternate(model, compiler(model)), alternate(reference, reference))
    assert len(compiler.graphs) == 2


@pytest.mark.filterwarnings("ignore:Merge lora module")
def test_adapter_is_saved_loaded_and_merged(tmp_path, monkeypatch):
    def dequantise_in_place(weight, state=None):
        return bnb.functional.dequantize_4bit(weight.data, weight.quant_state)

    if peft.__version__ < "0.17":  # These move the weight to a GPU to dequantise it.
        monkeypatch.setattr("peft.tuners.lora.bnb.dequantize_bnb_weight", dequantise_in_place)

    @torch.no_grad()
    def logits(forward):
        return forward(batch()["input_ids"]).logits

    model = with_adapters(base_model(), **FEW)
    compiled = Compiler()(model)
    train(model, compiled, [batch()])
    compiled.save_pretrained(tmp_path)

    loaded = peft.PeftModel.from_pretrained(base_model(), tmp_path)
    compiled = Compiler()(loaded)
    assert_same(logits(compiled), logits(model.eval()))
    loaded.merge_adapter()  # Replaces the weights under code that is already compiled.
    assert not torch.equal(logits(loaded), logits(model))
    assert_same(logits(compiled), logits(loaded))
    merged = loaded.merge_and_unload()
    assert_same(logits(Compiler()(merged)), logits(merged))


def test_trainer_with_torch_compile(tmp_path, monkeypatch):
    accelerate = pytest.importorskip("accelerate")
    rows = [{name: value[0] for name, value in batch(seed).items()} for seed in range(6)]
    monkeypatch.setattr("os.environ", os.environ.copy())  # Trainer passes its settings on through it.

    def fine_tune(**settings):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        model = with_adapters(base_model(), checkpointing=True, **FEW)
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=2,
            max_steps=3,
            optim="sgd",
            learning_rate=0.5,
            gradient_checkpointing=True,
            use_cpu=True,
            report_to=[],
            save_strategy="no",
            disable_tqdm=True,
            **settings,
        )
        loss = transformers.Trainer(model, arguments, train_dataset=rows).train().training_loss
        return loss, [parameter.detach() for parameter in model.parameters() if parameter.requires_grad]

    expected = fine_tune()
    assert_same(fine_tune(torch_compile=True, torch_compile_backend="aot_eager"), expected)
    counters = torch._dynamo.utils.counters
    assert (counters["stats"]["unique_graphs"], dict(counters["graph_break"])) == (1, {})


def test_generation_with_a_static_cache_has_a_graph_for_the_prompt_and_one_for_all_tokens():
    def generate(model):
        settings = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
        output = model.generate(
            input_ids=batch()["input_ids"][:1], max_new_tokens=5, cache_implementation="static", **settings
        )
        return output.sequences, output.logits

    reference, model = (with_adapters(base_model(use_cache=True), **FEW).eval() for _ in range(2))
    compiler, inner = Compiler(), model.get_base_model()
    inner.forward = compiler(inner.forward)
    assert_same(generate(model), generate(reference))
    assert len(compiler.graphs) == 2


def train_one_rank(rank, rendezvous):
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    batches = [batch(10 * rank + step) for step in range(3)]
    reference, model = (with_adapters(base_model(double_quantised), **FEW) for _ in range(2))
    parallel, counter = torch.nn.parallel.DistributedDataParallel, CompileCounterWithBackend("aot_eager")
    expected = train(reference, parallel(reference), batches)
    assert_same(train(model, parallel(torch.compile(model, backend=counter, fullgraph=True)), batches), expected)
    assert counter.frame_count == 1
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_under_ddp(tmp_path):
    result = run_python(
        __file__, tmp_path / "rendezvous", PYTHONPATH=os.pathsep.join(sys.path), GLOO_SOCKET_IFNAME="lo"
    )
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    torch.multiprocessing.spawn(train_one_rank, args=(sys.argv[1],), nprocs=2)
