"""Runs the 4-bit tests on torch 2.4 with the newest bitsandbytes, in a process of its own.

Install it with `pip install --no-deps --target FOLDER/VERSION bitsandbytes==VERSION`, and set NEWEST_BITSANDBYTES
to FOLDER.
"""

from harness import ROOT, path_with_side_install, run_python

VERSION = "0.50.2"
LAUNCHER = """
import sys, pytest, dynamo_subclass_fix, torch._dynamo, bitsandbytes
assert bitsandbytes.__version__ == sys.argv[1]
assert {entry.name: entry.state for entry in dynamo_subclass_fix.status()}["bitsandbytes-state-attributes"] == "applied"
sys.exit(pytest.main(sys.argv[2:]))
"""


def test_layers_of_the_newest_release_are_traced():
    path = path_with_side_install("NEWEST_BITSANDBYTES", VERSION)
    tests = [
        "tests/test_reproducers.py::test_reproducer_fails_stock_and_passes_patched[bitsandbytes-state-attributes]",
        "tests/fixes/test_bitsandbytes_backward_memory.py::test_no_dequantised_weight_is_kept_for_backward",
    ]
    done = run_python("-c", LAUNCHER, VERSION, "-q", "-m", "not inductor", *tests, cwd=ROOT, PYTHONPATH=path)
    assert done.returncode == 0, done.stdout + done.stderr
