"""Train each architecture and recipe here, stock and patched, and put the results into the table of docs/models.md.

The table has a column for each stack. This replaces the column of the running one, or adds it.
"""

import contextlib
import functools
import importlib.util
import logging
import re
import sys
import tempfile
import warnings
from pathlib import Path

import torch

import dynamo_subclass_fix
from dynamo_subclass_fix.patching.versions import installed_version

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))
import architectures  # noqa: E402
from qlora_models import base_model, batch, four_bit, train, with_adapters  # noqa: E402
from trl_runs import run_trainer  # noqa: E402

PAGE = ROOT / "docs" / "models.md"
TABLE = r"(?s)(<!-- table -->\n\n)(.*?)(\n<!-- end of table -->)"


def training(build, batches):
    def run(backend):
        model = build()
        torch.manual_seed(2)
        return train(model, torch.compile(model, backend=backend) if backend else model, batches)

    return run


def on_llama(convert=four_bit, **lora):
    return training(lambda: with_adapters(base_model(convert), True, target_modules=["q_proj"], **lora), BATCHES)


def with_adapter(name, **settings):
    def build():
        import peft

        model = peft.prepare_model_for_kbit_training(base_model())
        config = getattr(peft, name)(target_modules=["q_proj"], task_type="CAUSAL_LM", **settings)
        return peft.get_peft_model(model, config).train()

    return training(build, BATCHES)


def with_trl(kind, **settings):
    def run(backend):
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
            return run_trainer(kind, folder, backend, **settings)

    return run if importlib.util.find_spec("trl") else None


BATCHES = [batch(0), batch(1)]
ROWS = {
    **{
        name: training(functools.partial(architectures.build, name), architectures.batches(name))
        for name in architectures.ARCHITECTURES
    },
    "Llama, double quantisation": on_llama(functools.partial(four_bit, double_quant=True)),
    "Llama, DoRA": on_llama(use_dora=True),
    "Llama, AdaLoRA": with_adapter("AdaLoraConfig", total_step=9),
    "Llama, IA3": with_adapter("IA3Config", feedforward_modules=[]),
    "Llama, VeRA": with_adapter("VeraConfig", r=4),
    "TRL's `SFTTrainer`, packing": with_trl("SFT", packing=True),
    "TRL's `DPOTrainer`": with_trl("DPO"),
}


def verdict(run, expected):
    torch._dynamo.reset()
    try:
        with dynamo_subclass_fix.watch() as report:
            results = run("aot_eager")
    except Exception:  # noqa: BLE001 - the table shows it
        return "crash"
    try:
        torch.testing.assert_close(results, expected, rtol=1e-3, atol=1e-4)
    except AssertionError:
        return "wrong"
    return f"{report.graphs}{'b' if report.breaks or report.fallbacks else ''}"


def cell(name, run):
    if run is None:
        return "-"
    try:
        expected = run(None)
    except Exception as error:  # noqa: BLE001 - shown here, and as a dash in the table
        print(f"{name} does not train eagerly: {error!r}", file=sys.stderr)
        return "-"
    with dynamo_subclass_fix.disabled():
        stock = verdict(run, expected)
    return f"{stock} / **{verdict(run, expected)}**"


def with_column(table, heading, cells):
    header, _, *lines = [line.strip("| ").split(" | ") for line in table.splitlines()]
    columns = {title: {line[0]: line[place] for line in lines} for place, title in enumerate(header) if place}
    columns[heading] = cells
    rows = [[header[0], *columns], ["---"] * (len(columns) + 1)]
    rows += [[name, *(column.get(name, "-") for column in columns.values())] for name in cells]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    cells = {}
    for name, run in ROWS.items():
        cells[name] = cell(name, run)
        print(f"{name}: {cells[name]}", flush=True)
    releases = (f"{each} {installed_version(each).rpartition('.')[0]}" for each in ("torch", "transformers"))
    heading, text = ", ".join(releases), PAGE.read_text(encoding="utf-8")
    text = re.sub(TABLE, lambda found: found[1] + with_column(found[2], heading, cells) + found[3], text)
    PAGE.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
