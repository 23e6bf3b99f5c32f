import os
import sys
from pathlib import Path

import pytest

from harness import ROOT, needs_torch, run_python


@pytest.mark.skipif(sys.platform != "linux", reason="the program forks, and names Linux's loopback interface")
def test_two_ranks_train_as_one_dense_model(tmp_path):
    path = os.pathsep.join([str(ROOT / "tests"), *sys.path])
    run = run_python(Path(__file__).with_name("ddp_program.py"), tmp_path / "rendezvous", PYTHONPATH=path, timeout=300)
    assert run.returncode == 0, run.stderr


@needs_torch(2, 6, "`fully_shard` is not public")
@pytest.mark.skipif(sys.platform != "linux", reason="the program forks, and names Linux's loopback interface")
@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_sharded_model_is_as_in_one_process(tmp_path, ranks):
    path = os.pathsep.join([str(ROOT / "tests"), *sys.path])
    run = run_python(Path(__file__).with_name("sharded_program.py"), tmp_path, ranks, PYTHONPATH=path, timeout=400)
    assert run.returncode == 0, run.stderr
