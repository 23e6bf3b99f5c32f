"""Runs the cases on each old bitsandbytes, in a process of its own.

Install each with `pip install --no-deps --target FOLDER/VERSION bitsandbytes==VERSION`, and set LEGACY_BITSANDBYTES
to FOLDER.
"""

from pathlib import Path

import pytest

from harness import ROOT, needs_torch, path_with_side_install, run_python

HERE = Path(__file__).parent
LAUNCHER = """
import sys, pytest
from native.bitsandbytes import import_with_stand_in
assert import_with_stand_in().__version__ == sys.argv[1]
sys.exit(pytest.main(sys.argv[2:]))
"""


@needs_torch(2, 4, "not patched")
@pytest.mark.parametrize(
    ("version", "is_thorough"),
    [
        ("0.43.3", False),
        ("0.45.5", False),
        *(pytest.param(version, True, marks=pytest.mark.slow) for version in ("0.43.3", "0.44.1", "0.45.5")),
    ],
    ids={False: "brief", True: "thorough"}.get,
)
def test_legacy_release(version, is_thorough):
    path = path_with_side_install("LEGACY_BITSANDBYTES", version)
    tests = [
        HERE / "cases.py",
        f"{ROOT}/tests/test_reproducers.py::test_reproducer_fails_stock_and_passes_patched[bitsandbytes-legacy-kernels]",
    ]
    if version == "0.45.5":
        selection = "" if is_thorough else "::test_training_is_one_graph_whatever_the_outliers"
        tests.append(f"{HERE.parent / 'test_bitsandbytes_int8.py'}{selection}")
    options = ["--slow"] if is_thorough else ["-m", "not inductor"]
    done = run_python("-c", LAUNCHER, version, "-q", *options, *tests, cwd=ROOT, PYTHONPATH=path)
    assert done.returncode == 0, done.stdout + done.stderr
