"""What is compared with what. Each section returns a table."""

import contextlib
import functools
import importlib.metadata
import itertools
import shutil
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor

from counting import instructions
from report import Table
from workers import Spread, show_progress, take_turns, worker

MIB = 2**20
EAGER, STOCK, PATCHED, FLOOR = "eager", "compiled, stock", "compiled, patched", "compiled, not quantised"
WEIGHT_CLASSES = {"plain": "`nn.Parameter`", "tagged": "subclass", "intercepting": "subclass with `__torch_function__`"}


def _compare(title, workers, rounds, method, *arguments, warm_up=True):
    return take_turns(
        title, {name: functools.partial(ask, method, *arguments) for name, ask in workers.items()}, rounds, warm_up
    )


def _ratios(samples):
    baseline = next(iter(samples.values()))
    return {name: Spread.of_ratios(values, baseline) for name, values in samples.items()}


def _milliseconds(samples):
    seconds = statistics.median(samples)
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def qlora(arguments):
    """A training step and a one-token forward pass, as ratios to eager."""
    with contextlib.ExitStack() as stack:
        show_progress("qlora: building the models")
        workers = {
            name: stack.enter_context(worker("Qlora", name != EAGER, name != FLOOR, patched=name == PATCHED))
            for name in (EAGER, STOCK, PATCHED, FLOOR)
        }
        for name, ask in workers.items():
            show_progress(f"qlora: first step of {name}, for which Inductor may take minutes")
            ask("step")
        graphs = {name: ask("graphs") for name, ask in workers.items()}
        steps = _compare("qlora, step", workers, arguments.rounds, "step_seconds")
        saved = {name: ask("saved_bytes") for name, ask in workers.items()}
        tokens = _compare("qlora, one token", workers, arguments.rounds, "token_seconds", 1)
        fours = _compare("qlora, four sequences", workers, arguments.rounds, "token_seconds", 4)
    panels = {
        "step time": _ratios(steps),
        "saved for backward": {name: size / saved[EAGER] for name, size in saved.items()},
        "token, one sequence": _ratios(tokens),
        "token, four sequences": _ratios(fours),
    }
    times = [_milliseconds(samples[EAGER]) for samples in (steps, tokens, fours)]
    rows = [[EAGER, "", times[0], f"{saved[EAGER] / MIB:.1f} MiB", *times[1:]]]
    rows += [[name, graphs[name], *(panel[name] for panel in panels.values())] for name in (STOCK, PATCHED, FLOOR)]
    return Table(["", "graphs in step 1", *panels], rows, panels, highlight=PATCHED)


@contextlib.contextmanager
def _with_empty_caches(*arguments, patched=True):
    with (
        tempfile.TemporaryDirectory() as folder,
        worker("Qlora", *arguments, patched=patched, TORCHINDUCTOR_CACHE_DIR=folder) as ask,
    ):
        yield ask


def blocks(arguments):
    """The first two steps of eight layers with empty caches, and later steps as ratios to eager."""
    variants = {
        "whole model, patched": (True, True, True),
        "each block, stock": ("blocks", True, False),
        "each block, patched": ("blocks", True, True),
        "each block, not quantised": ("blocks", False, False),
    }
    with contextlib.ExitStack() as stack:
        workers, first = {EAGER: stack.enter_context(worker("Qlora", False, True, 8, patched=False))}, {}
        for name, (compiled, quantised, patched) in variants.items():
            show_progress(f"blocks: first steps of {name}")
            ask = workers[name] = stack.enter_context(_with_empty_caches(compiled, quantised, 8, patched=patched))
            first[name] = [f"{ask('first_steps_seconds'):.0f} s", ask("graphs")]
        steps = _ratios(_compare("blocks, step", workers, min(arguments.rounds, 7), "step_seconds"))
    return Table(
        ["", "first two steps", "graphs", "later steps"], [[name, *first[name], steps[name]] for name in first]
    )


def depth(arguments):
    """The first two steps with checkpointing and each block compiled, for a shallow and a deep model."""
    rows = []
    for layers in (2, arguments.layers):
        show_progress(f"depth: {layers} layers")
        with _with_empty_caches("blocks", True, layers, True) as ask:
            rows.append([layers, ask("first_steps_seconds"), ask("graphs"), 2 * ask("step_seconds")])
    table = [
        [count, f"{first:.0f} s", first / rows[0][1], graphs, f"{later:.1f} s"] for count, first, graphs, later in rows
    ]
    return Table(["blocks", "first two steps", "ratio", "graphs", "two later steps"], table)


def gpu(arguments):
    """A training step and a one-token forward pass on a GPU, as ratios to eager."""
    import torch

    if not torch.cuda.is_available():
        raise SystemExit("the section gpu needs a CUDA device")
    variants = {EAGER: (None, False), STOCK: ("default", False), PATCHED: ("default", True)}
    variants |= {f"{name}, CUDA graphs": ("reduce-overhead", name == PATCHED) for name in (STOCK, PATCHED)}
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(variants)) as pool:

        def at_once(function):  # Only for loading and compiling, which are not timed.
            return dict(zip(variants, pool.map(function, variants)))

        show_progress("gpu: building and compiling the models")
        starting = {name: worker("QloraOnGpu", mode, patched=patched) for name, (mode, patched) in variants.items()}
        workers = at_once(lambda name: stack.enter_context(starting[name]))
        graphs = at_once(lambda name: workers[name]("first_step_graphs"))
        at_once(lambda name: workers[name]("step_seconds"))
        steps = _compare("gpu, step", workers, arguments.rounds, "step_seconds")
        # A CUDA graph's memory is set aside when it is recorded, so a step allocates none.
        peaks = {name: workers[name]("peak_bytes") for name in (EAGER, STOCK, PATCHED)}
        at_once(lambda name: workers[name]("token_seconds"))
        tokens = _compare("gpu, one token", workers, arguments.rounds, "token_seconds")
    rows = [[EAGER, "", _milliseconds(steps[EAGER]), f"{peaks[EAGER] / MIB:.0f} MiB", _milliseconds(tokens[EAGER])]]
    for name in list(variants)[1:]:
        peak_ratio = peaks[name] / peaks[EAGER] if name in peaks else ""
        rows.append([name, graphs[name], _ratios(steps)[name], peak_ratio, _ratios(tokens)[name]])
    setting = f"transformers {importlib.metadata.version('transformers')}, {torch.cuda.get_device_name()}"
    return Table(["", "graphs in step 1", "step time", "peak memory", "one-token time"], rows, setting=setting)


def _peak(layers, checkpointing):
    peaks = {}
    for name in (EAGER, STOCK, PATCHED):
        show_progress(f"peak: {layers} layers, {name}; Inductor takes several minutes")
        with worker("Qlora", name != EAGER, True, layers, checkpointing, True, patched=name == PATCHED) as ask:
            peaks[name] = ask("peak_bytes")
    rows = [[name, f"{size / MIB:.0f} MiB", size / peaks[EAGER]] for name, size in peaks.items()]
    return Table([f"{layers} layers", "peak", "ratio to eager"], rows)


def peak(arguments):
    """The most memory that a training step of a deep model holds at once."""
    return _peak(arguments.layers, checkpointing=False)


def peak_checkpointing(arguments):
    """The same with gradient checkpointing."""
    return _peak(arguments.layers, checkpointing=True)


def kernels(arguments):
    """Nanoseconds for each weight in bitsandbytes' 4-bit operations, eager and compiled."""
    rows = []
    with worker("Kernels") as ask:
        for operation in ("dequantize_4bit", "gemv_4bit"):
            for shape in ((1536, 576), (4096, 4096)):
                turns = {
                    name: functools.partial(ask, "seconds", operation, shape, name != EAGER)
                    for name in (EAGER, PATCHED)
                }
                samples = take_turns(f"kernels, {operation}", turns, arguments.rounds)
                costs = [statistics.median(values) * 1e9 / (shape[0] * shape[1]) for values in samples.values()]
                gain = Spread.of_ratios(samples[EAGER], samples[PATCHED])
                rows.append([f"`{operation}`", "{} x {}".format(*shape), *costs, gain])
    return Table(["", "weight", EAGER, PATCHED, "times as fast"], rows)


def threads(arguments):
    """Wall time of one 4-bit layer on one thread and on two. It needs two idle cores."""
    table = []
    with worker("Product") as ask:
        for count, rows in itertools.product((1, 2), (1, 4, 8)):
            turns = {name: functools.partial(ask, "seconds", count, rows, name != EAGER) for name in (EAGER, PATCHED)}
            samples = take_turns(f"threads, {count} for {rows} rows", turns, arguments.rounds)
            table.append([count, rows, *map(_milliseconds, samples.values()), _ratios(samples)[PATCHED]])
    return Table(["threads", "rows", EAGER, PATCHED, "ratio"], table)


def overhead(arguments):
    """Instructions with the patches, as ratios. It needs valgrind."""
    if shutil.which("valgrind") is None:
        raise SystemExit("the section overhead needs valgrind")
    show_progress("overhead: four runs under callgrind, of some minutes each")
    pairs = {
        "no subclass, over stock": (instructions("NoSubclass"), instructions("NoSubclass", patched=False)),
        "`__torch_function__`, over `nn.Parameter`": (
            instructions("Chain", "intercepting"),
            instructions("Chain", "plain"),
        ),
    }
    rows = [[name, *(f"{ours / base:.3f}" for ours, base in zip(*pair))] for name, pair in pairs.items()]
    return Table(["", "compiling", "each call"], rows)


@contextlib.contextmanager
def _workers_by_weight_class():
    with contextlib.ExitStack() as stack:
        yield {title: stack.enter_context(worker("ManyWeights", name)) for name, title in WEIGHT_CLASSES.items()}


def subclasses(arguments):
    """Many subclass weights, as ratios to as many plain parameters."""
    rows = []
    with _workers_by_weight_class() as workers:
        for ask in workers.values():
            ask("compile_seconds", 2, True)  # pays for the imports
        for count, whole in ((20, False), (200, False), (2000, False), (200, True)):
            title, backend = f"subclasses, {count} weights", "`aot_eager`" if whole else "none"
            rounds = max(2, min(arguments.rounds, 600 // count))
            compiling = _compare(title, workers, rounds, "compile_seconds", count, whole, warm_up=False)
            measured = {"compile time": compiling}
            if count == 200:
                measured["time per call"] = _compare(title, workers, arguments.rounds, "call_seconds")
            for what, samples in measured.items():
                baseline = _milliseconds(samples[WEIGHT_CLASSES["plain"]])
                rows.append([what, count, backend, baseline, *list(_ratios(samples).values())[1:]])
    return Table(["", "weights", "backend", *WEIGHT_CLASSES.values()], sorted(rows, key=lambda row: row[0]))


def leaks(arguments):
    """What is left after many calls, and after the model is deleted."""
    show_progress("leaks: 10,000 calls")
    with _workers_by_weight_class() as workers:
        rows = []
        for name, ask in workers.items():
            ask("compile_seconds", 5, True)
            rows.append([name, f"{ask('growth_in_bytes', 10_000)} bytes", ask("weights_that_outlive_the_model")])
    return Table(["weights", "heap growth over 10,000 calls", "of 5 weights, alive after the model"], rows)


def caches(arguments):
    """Look-ups in Inductor's graph cache by two processes that train the same model."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name in ("first process", "second process"):
            show_progress(f"caches: {name}")
            settings = {"TORCHINDUCTOR_CACHE_DIR": folder, "TORCHINDUCTOR_FX_GRAPH_CACHE": "1"}
            with worker("Qlora", True, True, 1, **settings) as ask:
                rows.append([name, *ask("cache_lookups")])
    return Table(["", "hits", "misses"], rows)


SECTIONS = {
    section.__name__.replace("_", "-"): section
    for section in (
        qlora,
        blocks,
        depth,
        kernels,
        threads,
        overhead,
        subclasses,
        leaks,
        caches,
        peak,
        peak_checkpointing,
        gpu,
    )
}
