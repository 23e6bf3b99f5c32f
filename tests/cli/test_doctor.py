import pytest
import torch

import dynamo_subclass_fix
from dynamo_subclass_fix.cli import doctor
from dynamo_subclass_fix.cli.main import main
from dynamo_subclass_fix.fixes import PATCHES
from dynamo_subclass_fix.torch_api.release import RELEASE
from harness import needs_torch


@pytest.fixture(autouse=True)
def without_importing_every_library(monkeypatch):
    monkeypatch.setattr(doctor, "settled_statuses", lambda registry: registry.status())


@needs_torch(2, 4, "subclasses are not traced")
def test_a_healthy_install_passes_and_shows_versions_and_patches(capsys, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_SUPPRESS_ERRORS", "0")
    monkeypatch.setenv("HF_TOKEN", "a secret")
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    rows = dict(line.split(maxsplit=1) for line in output.splitlines() if line)
    assert (rows["torch"], rows["TORCHDYNAMO_SUPPRESS_ERRORS"]) == (torch.__version__, "0")
    assert {patch.name for patch in PATCHES} | {"python", "ok:"} <= rows.keys()
    assert {package for patch in PATCHES for package in patch.supported} <= rows.keys()
    assert "a secret" not in output


@pytest.mark.skipif(RELEASE >= (2, 7), reason="stock torch passes the check")
def test_it_fails_without_the_patches(capsys):
    with dynamo_subclass_fix.disabled():
        assert main(["doctor"]) == 1
    assert "FAILED: a Parameter subclass compiles" in capsys.readouterr().out


@needs_torch(2, 4, "subclasses are not traced")
def test_it_fails_on_a_wrong_result(monkeypatch, capsys):
    def wrong(graph, inputs):
        return lambda *arguments: [result + 1 for result in graph(*arguments)]

    stock = torch._dynamo.lookup_backend
    monkeypatch.setattr(torch._dynamo, "lookup_backend", lambda name: wrong if name == "aot_eager" else stock(name))
    assert main(["doctor"]) == 1
    assert "not close" in capsys.readouterr().out


def test_it_fails_if_nothing_is_compiled(monkeypatch, capsys):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    assert main(["doctor"]) == 1
    assert "nothing was compiled" in capsys.readouterr().out
