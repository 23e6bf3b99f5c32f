"""A user's type checker understands the public names."""

import os
import subprocess
import sys

import pytest

from harness import ROOT

pytest.importorskip("mypy")

PROGRAMS = [
    "tests/typing/user_program.py",
    "examples/packed_int4.py",
    "examples/trainable_split.py",
    "examples/c_kernel.py",
]


def test_mypy_accepts_what_is_right_and_finds_each_mistake(tmp_path):
    # A user has none of this project's settings, and is shown no error from inside an installed package.
    as_a_user = ["--config-file=", "--follow-imports=silent", f"--cache-dir={tmp_path}"]
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", *as_a_user, "--warn-unused-ignores", "--check-untyped-defs", *PROGRAMS],
        cwd=ROOT,
        env={**os.environ, "MYPYPATH": str(ROOT / "src")},
        capture_output=True,
        text=True,
    )
    assert checked.returncode == 0, checked.stdout + checked.stderr
