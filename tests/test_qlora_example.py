"""examples/qlora.py, on a tiny model in a folder."""

import re
import runpy
import sys

import pytest
from qlora_models import base_model

from harness import RELEASE, ROOT

pytest.importorskip("bitsandbytes", minversion="0.46")
pytest.importorskip("peft")
tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    folder = tmp_path / "model"
    base_model(None).save_pretrained(folder)
    characters = tokenizers.models.BPE({chr(code): code for code in range(128)}, merges=[], unk_token="?")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(characters)).save_pretrained(folder)

    def run(*arguments):
        defaults = ["--model", folder, "--steps", 2, "--tokens", 8, "--backend", "aot_eager"]
        monkeypatch.setattr(sys, "argv", ["qlora.py", *map(str, (*defaults, *arguments))])
        runpy.run_path(str(ROOT / "examples" / "qlora.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_table_shows_one_graph_and_eagers_losses(run_example, tmp_path):
    printed = run_example("--checkpointing", "--output", tmp_path / "adapter")
    # On these releases stock torch breaks nothing here, but compiles a second graph.
    graphs, breaks = ("2", "0") if RELEASE in ((2, 8), (2, 9)) else (r"\d+", r"[1-9]\d*")
    assert re.search(rf"^graphs +{graphs} +1$", printed, re.MULTILINE)
    assert re.search(rf"^graph breaks +{breaks} +0$", printed, re.MULTILINE)
    assert re.search(r"^last step( +[\d.]+ s){2}$", printed, re.MULTILINE)
    losses = re.findall(r"^loss, step \d +(\S+) +\S+ +(\S+)$", printed, re.MULTILINE)
    assert [float(patched) for _, patched in losses] == pytest.approx([float(eager) for eager, _ in losses], abs=1e-3)
    assert len(losses) == 2
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()


@pytest.mark.slow
def test_stock_is_timed_on_request(run_example):
    assert re.search(r"^last step( +[\d.]+ s){3}$", run_example("--time-stock"), re.MULTILINE)


@pytest.mark.parametrize(
    ("content", "message"), [(b"short", "has 5 tokens and 32 are needed"), (b"\xff", "Cannot read")]
)
def test_unusable_text_is_explained(run_example, tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run_example("--text", tmp_path / "text")


def test_existing_output_is_not_overwritten(run_example, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run_example("--output", tmp_path)
    assert "already exists" in capsys.readouterr().err
