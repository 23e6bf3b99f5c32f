"""Instructions as callgrind counts them, for differences that are too small to time."""

import gc
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

CALLS = 20


def instructions(workload, *arguments, patched=True):
    """Those of one compilation and of one call. The workload has `call()`, and `forget()` to drop its graphs."""
    environment = {
        **os.environ,
        "DYNAMO_SUBCLASS_FIX": "on" if patched else "off",
        "OMP_NUM_THREADS": "1",
        "PYTHONHASHSEED": "0",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    with tempfile.TemporaryDirectory() as folder:
        options = ["--tool=callgrind", "--instr-atstart=no", f"--callgrind-out-file={folder}/count"]
        command = ["valgrind", *options, sys.executable, __file__, workload, *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if done.returncode:
            raise SystemExit(f"{workload} failed under valgrind:\n{done.stderr}")
        dumps = (Path(folder, f"count.{number}").read_text(errors="replace") for number in (1, 2))
        compiling, calling = (int(re.search(r"^totals: (\d+)", dump, re.MULTILINE)[1]) for dump in dumps)
    return compiling, calling / CALLS


def _control(option):
    subprocess.run(["callgrind_control", option, str(os.getpid())], capture_output=True, check=True)


def _count(workload):
    workload.call()  # The first compilation pays for the imports.
    workload.forget()
    gc.collect()
    gc.freeze()  # One collection of all that is imported would outweigh the difference.
    _control("--instr=on")
    workload.call()
    _control("--dump")
    workload.call()
    _control("--zero")
    for _ in range(CALLS):
        workload.call()
    _control("--dump")
    _control("--instr=off")


if __name__ == "__main__":
    import workloads

    _count(getattr(workloads, sys.argv[1])(*sys.argv[2:]))
