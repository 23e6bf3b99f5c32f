"""Compare many random subclass programs, compiled against eager.

    python tools/fuzz.py --programs 5000 [--seed 1] [--backend inductor] [--stock] [--shrink]

Exits with status 1 if any program differs. With --shrink it stops at the first and prints the smallest like it.
"""

import argparse
import collections
import gc
import logging
import sys
from pathlib import Path

import hypothesis
import torch

import dynamo_subclass_fix

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from random_programs import Meaningless, check, programs


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", default="aot_eager")
    parser.add_argument("--stock", action="store_true", help="switch the patches off")
    parser.add_argument("--shrink", action="store_true")
    args = parser.parse_args()
    if args.stock:
        dynamo_subclass_fix.revert()
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    counts = collections.Counter()
    gc.freeze()  # Collections would otherwise walk all of torch, again and again.

    @hypothesis.seed(args.seed)
    @hypothesis.settings(
        max_examples=args.programs, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
    )
    @hypothesis.given(programs())
    def compare(program):
        try:
            counts["right, unbroken" if check(program, args.backend) else "right, with breaks"] += 1
        except Meaningless:
            hypothesis.reject()
        except Exception as error:
            if args.shrink:
                raise
            verdict = "wrong" if type(error) is AssertionError and str(error).startswith("result") else "crash"
            counts[verdict] += 1
            message = " ".join(str(error).split())[:300]
            print(f"==== {verdict}: {type(error).__name__}: {message}\n{program}", flush=True)
        if (done := sum(counts.values())) % 250 == 0:
            print(f"{done} of {args.programs}: {dict(counts)}", file=sys.stderr, flush=True)

    compare()
    print(f"torch {torch.__version__}: {sum(counts.values())} programs: {dict(counts)}")
    return 1 if counts["wrong"] or counts["crash"] else 0


if __name__ == "__main__":
    sys.exit(main())
