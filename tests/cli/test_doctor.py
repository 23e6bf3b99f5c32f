import pytest
import torch

import dynamo_subclass_fix
from dynamo_subclass_fix.cli import doctor
from dynamo_subclass_fix.cli.main import main
from dynamo_subclass_fix.diagnosis import stack_check
from dynamo_subclass_fix.fixes import PATCHES
from dynamo_subclass_fix.torch_api.release import RELEASE
from harness import needs_torch


@pytest.fixture(autouse=True)
def without_importing_every_library(monkeypatch):
    monkeypatch.setattr(doctor, "settled_statuses", lambda registry: registry.status())
    monkeypatch.setattr(stack_check, "installed_libraries", list)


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


@needs_torch(2, 6, "older releases are tested with older libraries only")
def test_it_trains_on_the_installed_libraries_and_fails_unless_that_is_one_graph(capsys, monkeypatch):
    for library in stack_check.LIBRARIES:
        pytest.importorskip(library)
    monkeypatch.setattr(stack_check, "installed_libraries", lambda: list(stack_check.LIBRARIES))
    assert main(["doctor"]) == 0
    assert "ok: a tiny model trains with transformers, peft, bitsandbytes" in capsys.readouterr().out
    with dynamo_subclass_fix.disabled("bitsandbytes-compute-dtype"):
        assert main(["doctor"]) == 1
    findings = capsys.readouterr().out.partition("FAILED: a tiny model trains")[2]
    assert "`bitsandbytes-compute-dtype`, now off" in " ".join(findings.split())


@needs_torch(2, 4, "subclasses are not traced")
@pytest.mark.parametrize("library", stack_check.LIBRARIES)
def test_it_trains_with_whichever_library_is_installed(capsys, monkeypatch, library):
    pytest.importorskip(library)
    monkeypatch.setattr(stack_check, "installed_libraries", lambda: [library])
    assert main(["doctor"]) == 0
    assert f"ok: a tiny model trains with {library} in" in capsys.readouterr().out
