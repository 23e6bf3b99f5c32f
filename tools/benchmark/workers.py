"""Workloads in processes of their own, which take turns."""

import contextlib
import multiprocessing
import os
import statistics
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

_workload = None


class Spread(NamedTuple):
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, samples):
        low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
        return cls(median, low, high)

    @classmethod
    def of_ratios(cls, samples, baseline):
        """Each sample is divided by the baseline's from the same round, which met the same load."""
        return cls.of([sample / base for sample, base in zip(samples, baseline)])

    def __str__(self):
        return f"{self.median:.2f} ({self.low:.2f}-{self.high:.2f})"


def cpu_seconds(run, repeats=1):
    start = time.process_time()
    for _ in range(repeats):
        run()
    return (time.process_time() - start) / repeats


def show_progress(text):
    if sys.stderr.isatty():
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)
    elif text:
        print(text, file=sys.stderr, flush=True)


@contextlib.contextmanager
def worker(workload, *arguments, patched=True, **environment):
    """Yields `ask(method, *arguments)`, which calls a `workloads` object that lives in a new process."""
    environment = {"DYNAMO_SUBCLASS_FIX": "on" if patched else "off", "HF_HUB_OFFLINE": "1", **environment}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(_start, workload, arguments, environment).result()
        yield lambda method, *arguments: pool.submit(_call, method, arguments).result()


def take_turns(title, measurements, rounds, warm_up=True):
    """Each measurement's samples. One unrecorded call comes first, and the order is reversed every round."""
    for name, measure in measurements.items() if warm_up else ():
        show_progress(f"{title}: warming up {name}")
        measure()
    samples = {name: [] for name in measurements}
    for turn in range(rounds):
        if turn == 0 or sys.stderr.isatty():
            show_progress(f"{title}: round {turn + 1} of {rounds}")
        for name in list(measurements)[:: -1 if turn % 2 else 1]:
            samples[name].append(measurements[name]())
    show_progress("")
    return samples


def _start(workload, arguments, environment):
    global _workload
    os.environ.update(environment, OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1", KINETO_LOG_LEVEL="5")
    warnings.simplefilter("ignore")
    import workloads

    _workload = getattr(workloads, workload)(*arguments)


def _call(method, arguments):
    return getattr(_workload, method)(*arguments)
