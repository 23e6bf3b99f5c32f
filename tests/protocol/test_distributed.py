import os
import sys
from pathlib import Path

import pytest

from harness import ROOT, run_python


@pytest.mark.skipif(sys.platform != "linux", reason="the program forks, and names Linux's loopback interface")
def test_two_ranks_train_as_one_dense_model(tmp_path):
    path = os.pathsep.join([str(ROOT / "tests"), *sys.path])
    run = run_python(Path(__file__).with_name("ddp_program.py"), tmp_path / "rendezvous", PYTHONPATH=path, timeout=300)
    assert run.returncode == 0, run.stderr
