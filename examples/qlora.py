"""Fine-tune a language model in 4 bits three times: eagerly, compiled by stock torch, and compiled with the patches.

Each block is compiled on its own, so that all of them share one graph. Prints the runs' graphs, graph breaks, step
times and losses. In a program of your own, the import below is the only change.
"""

import argparse
import contextlib
import dataclasses
import math
import sys
import time
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import torch

import dynamo_subclass_fix

try:
    import bitsandbytes as bnb
    import peft
    import transformers
except ModuleNotFoundError as error:
    sys.exit(f"This example needs {error.name}: pip install bitsandbytes peft transformers accelerate")

HAS_GPU = torch.cuda.is_available()
#: Before, each module is compiled anew, so the whole model is compiled at once.
BLOCKS_SHARE_GRAPHS = torch.__version__ >= "2.5"
SEQUENCES_IN_BATCH = 2


@dataclasses.dataclass
class Run:
    losses: list = dataclasses.field(default_factory=list)
    seconds: list = dataclasses.field(default_factory=list)
    graphs: int = 0
    breaks: int = 0


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hugging Face Hub, or a folder")
    add("--text", type=Path, help="a UTF-8 file to train on, instead of Python's language reference")
    add("--steps", type=positive, default=5, help="training steps in each run")
    add("--tokens", type=positive, default=64, help="tokens in each sequence")
    add("--checkpointing", action="store_true", help="use gradient checkpointing")
    add("--no-comparison", action="store_true", help="run only the last of the three")
    add("--time-stock", action="store_true", help="use the backend without the import too, which takes minutes more")
    add("--output", type=Path, help="a new folder in which to save the last run's adapter")
    add("--backend", default="inductor", help="the torch.compile backend")
    arguments = parser.parse_args()
    if arguments.backend not in torch.compiler.list_backends(exclude_tags=()):
        parser.error(f"torch has no backend named {arguments.backend!r}; try inductor or aot_eager")
    if arguments.tokens < 2:
        parser.error("--tokens must be at least 2, so that there is a token to predict")
    if arguments.output and arguments.output.exists():
        parser.error(f"{arguments.output} already exists")
    return arguments


def read_batches(arguments):
    try:
        text = arguments.text.read_text(encoding="utf-8") if arguments.text else "\n".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {arguments.text}: {error}")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load {arguments.model}: {error}")
    shape = (arguments.steps, SEQUENCES_IN_BATCH, arguments.tokens)
    ids = tokenizer(text, truncation=True, max_length=math.prod(shape))["input_ids"]
    if len(ids) < math.prod(shape):
        sys.exit(f"The text has {len(ids)} tokens and {math.prod(shape)} are needed. Lower --steps or --tokens.")
    return [batch.clone() for batch in torch.tensor(ids, device="cuda" if HAS_GPU else "cpu").view(shape)]


def load_in_4_bits(name):
    load = transformers.AutoModelForCausalLM.from_pretrained
    if HAS_GPU:
        config = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        )
        return load(name, quantization_config=config, device_map={"": 0})

    # transformers 4.49 quantises only on GPUs, although bitsandbytes can do it on a CPU.
    model = load(name).float()
    head = model.get_output_embeddings()
    for parent in list(model.modules()):
        for child_name, child in list(parent.named_children()):
            is_transposed = isinstance(child, transformers.pytorch_utils.Conv1D)
            if child is not head and (is_transposed or type(child) is torch.nn.Linear):
                weight = child.weight.data.t() if is_transposed else child.weight.data
                layer = bnb.nn.Linear4bit(*reversed(weight.shape), bias=False, quant_type="nf4", device="meta")
                layer.weight = bnb.nn.Params4bit(weight, quant_type="nf4", module=layer).to("cpu")
                layer.bias = child.bias
                setattr(parent, child_name, layer)
    model.is_loaded_in_4bit = True
    return model


def load_with_adapters(arguments):
    model = load_in_4_bits(arguments.model)
    model.config.use_cache = False
    model = peft.prepare_model_for_kbit_training(
        model, arguments.checkpointing, {"use_reentrant": not BLOCKS_SHARE_GRAPHS}
    )
    model.enable_input_require_grads()  # The first block is then like the others, and needs no graph of its own.
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")).train()


def blocks_of(model):
    return max((each for each in model.modules() if isinstance(each, torch.nn.ModuleList)), key=len)


def fine_tune(title, arguments, batches, backend=None, output=None):
    print(f"\n{title}\n  loading and quantising {arguments.model}", flush=True)
    model, run = load_with_adapters(arguments), Run()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-4)

    if backend:
        for block in blocks_of(model) if BLOCKS_SHARE_GRAPHS else [model]:
            block.compile(backend=backend)
        print(f"  compiling with the backend {backend!r} during step 1, which can take a minute or two", flush=True)
    with dynamo_subclass_fix.watch() if backend else contextlib.nullcontext() as report:
        for step, ids in enumerate(batches, start=1):
            start = time.perf_counter()
            loss = model(input_ids=ids, labels=ids).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.losses.append(loss.item())
            run.seconds.append(time.perf_counter() - start)
            print(f"  step {step}/{len(batches)}: loss {loss:.4f}, {run.seconds[-1]:.1f} s", flush=True)
    if backend:
        run.graphs, run.breaks = report.graphs, sum(found.count for found in report.breaks)
    if output:
        model.save_pretrained(output)
        print(f"  saved the adapter in {output}")
    return run


def print_comparison(eager, stock, patched, is_stock_timed):
    def row(*cells):
        print("{:<16}{:>10}{:>22}{:>19}".format(*cells))

    print()
    row(f"torch {torch.__version__.partition('+')[0]}", "eager", "without the import", "with the import")
    row("graphs", "", stock.graphs, patched.graphs)
    row("graph breaks", "", stock.breaks, patched.breaks)
    for name, step in [("first step", 0), ("last step", -1)][: len(eager.seconds)]:
        times = [f"{run.seconds[step]:.1f} s" for run in (eager, stock, patched)]
        row(name, times[0], times[1] if is_stock_timed else "", times[2])
    for step, losses in enumerate(zip(eager.losses, stock.losses, patched.losses), start=1):
        row(f"loss, step {step}", *(f"{loss:.4f}" for loss in losses))


def main():
    arguments = parse_arguments()
    batches = read_batches(arguments)
    if arguments.no_comparison:
        run = fine_tune("compiled, with the import", arguments, batches, arguments.backend, arguments.output)
        print(f"\ngraphs: {run.graphs}, graph breaks: {run.breaks}")
        return
    with dynamo_subclass_fix.disabled():
        eager = fine_tune("1/3: eager", arguments, batches)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The table counts the breaks that stock torch warns about.
            # This backend finds the same graphs and breaks, and generates no code for them.
            backend = arguments.backend if arguments.time_stock else "eager"
            stock = fine_tune("2/3: compiled, without the import", arguments, batches, backend)
    patched = fine_tune("3/3: compiled, with the import", arguments, batches, arguments.backend, arguments.output)
    print_comparison(eager, stock, patched, arguments.time_stock)


if __name__ == "__main__":
    main()
