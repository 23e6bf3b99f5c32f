"""Runs the cases on each old bitsandbytes, in a process of its own.

Install each with `pip install --no-deps --target FOLDER/VERSION bitsandbytes==VERSION`, and set LEGACY_BITSANDBYTES
to FOLDER.
"""

import os
from pathlib import Path

import pytest

from harness import ROOT, needs_torch, run_python

HERE = Path(__file__).parent
LAUNCHER = """
import sys, pytest
from native.bitsandbytes import import_with_stand_in
assert import_with_stand_in().__version__ == sys.argv[1]
sys.exit(pytest.main(sys.argv[2:]))
"""


@needs_torch(2, 4, "not patched")
@pytest.mark.parametrize("version", ["0.43.3", pytest.param("0.44.1", marks=pytest.mark.slow), "0.45.5"])
def test_legacy_release(version, request):
    if "LEGACY_BITSANDBYTES" not in os.environ:
        pytest.skip("LEGACY_BITSANDBYTES is not set")
    tests = [
        HERE / "cases.py",
        f"{ROOT}/tests/test_reproducers.py::test_reproducer_fails_stock_and_passes_patched[bitsandbytes-legacy-kernels]",
    ]
    is_thorough = request.config.getoption("--slow")
    if version == "0.45.5":
        selection = "" if is_thorough else "::test_training_is_one_graph_whatever_the_outliers"
        tests.append(f"{HERE.parent / 'test_bitsandbytes_int8.py'}{selection}")
    options = ["--slow"] if is_thorough else ["-m", "not inductor"]
    folders = [Path(os.environ["LEGACY_BITSANDBYTES"], version), ROOT / "tests", os.environ.get("PYTHONPATH", "")]
    path = os.pathsep.join(filter(None, map(str, folders)))
    done = run_python("-c", LAUNCHER, version, "-q", *options, *tests, cwd=ROOT, PYTHONPATH=path)
    assert done.returncode == 0, done.stdout + done.stderr
