"""Compare many random subclass programs three ways: eager, patched and, where those differ, stock torch.

    python tools/fuzz.py --programs 5000 --out failures
    python tools/fuzz.py --seed 1234 --programs 1 --shrink --out failures    # one program again, cut down

Each program has a seed of its own, counted up from --seed. Those that are invalid in eager are skipped, so give
runs that should not overlap seeds far apart. Exits with status 1 if any program fails.
"""

import argparse
import collections
import faulthandler
import functools
import gc
import itertools
import logging
import sys
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from random_programs import generator, wrappers
from random_programs.judge import Outcome, judge
from random_programs.scripts import report, script
from random_programs.shrinking import shrink


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--programs", type=int, default=1000, help="how many valid programs to compare")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first program")
    parser.add_argument("--wrappers", action="store_true", help="draw subclasses with `__torch_dispatch__`")
    parser.add_argument("--backend", default="aot_eager")
    parser.add_argument("--fullgraph", action="store_true", help="a program that needs a break is counted apart")
    parser.add_argument("--out", type=Path, help="a folder for the failing programs, as stand-alone scripts")
    parser.add_argument("--shrink", action="store_true", help="cut each failing program down, at some 15 compilations")
    return parser.parse_args()


def main():
    args = parse_arguments()
    faulthandler.enable()  # After a crash, the name of the program's file in the traceback gives its seed.
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
    compare = functools.partial(judge, backend=args.backend, fullgraph=args.fullgraph)
    counts, failures = collections.Counter(), collections.defaultdict(list)
    started, done = time.process_time(), 0

    for seed in itertools.count(args.seed):
        if done >= args.programs:
            break
        program = (wrappers if args.wrappers else generator).generate(seed)
        faulthandler.dump_traceback_later(300, exit=True)  # On some releases a rare program deadlocks, even in eager.
        verdict = compare(program)
        faulthandler.cancel_dump_traceback_later()
        counts[verdict.outcome] += 1
        if verdict.outcome is Outcome.INVALID:
            continue
        if verdict.failed:
            failures[verdict.kind].append(seed)
            if args.shrink:
                program, verdict = shrink(program, verdict, compare)
            print(report(program, verdict), flush=True)
            if args.out:
                text = script(program, verdict, args.backend, args.fullgraph)
                (args.out / f"seed_{seed}.py").write_text(text, encoding="utf-8")
        done += 1
        if done == 1 or done % 250 == 0:
            gc.collect()
            gc.freeze()  # Collections would otherwise walk all of torch, again and again.
        if done % 250 == 0:
            print(f"{done} of {args.programs}, {sum(map(len, failures.values()))} failed", file=sys.stderr, flush=True)

    seconds = (time.process_time() - started) / max(done, 1)
    print(f"torch {torch.__version__}, {args.backend}: {done} programs, {seconds:.2f} s of CPU time each")
    for outcome in Outcome:
        print(f"{counts[outcome]:6}  {outcome.value}")
    for kind, seeds in sorted(failures.items()):
        print(f"{kind}: seeds {' '.join(map(str, seeds))}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
