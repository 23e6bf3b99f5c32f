import importlib
import shutil

import pytest

from harness import ROOT


@pytest.mark.skipif(shutil.which("gcc") is None, reason="gcc is not installed")
def test_example_runs(capsys, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    importlib.import_module("c_kernel").main()
    assert "One graph" in capsys.readouterr().out
