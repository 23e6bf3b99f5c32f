"""C libraries for the tests, built on first use."""

import ctypes
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest


@functools.cache
def load(name):
    if shutil.which("gcc") is None:
        pytest.skip("gcc is not installed")
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder) / f"{name}.so"
        source = Path(__file__).with_name(f"{name}.c")
        subprocess.run(["gcc", "-O1", "-shared", "-fPIC", "-o", built, source, "-lm"], check=True)
        return ctypes.CDLL(str(built))
