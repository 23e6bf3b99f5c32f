import sys

import pytest

from dynamo_subclass_fix import testing
from dynamo_subclass_fix.cli.main import main
from harness import ROOT, needs_torch, run_python

pytestmark = needs_torch(2, 4, "there is no flatten protocol to test")
EXAMPLE = f"{ROOT / 'examples/trainable_split.py'}:split"
FAULTY = """
import torch

class Forgetful(torch.nn.Parameter):
    @classmethod
    def of(cls, tensor):
        return cls(tensor)

number = 1
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "faulty.py").write_text(FAULTY)
    (tmp_path / "unloadable.py").write_text("import no_such_package")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("faulty", "unloadable"):
        sys.modules.pop(name, None)


def test_a_line_for_each_law_and_status_0(capsys, tmp_path):
    assert main(["check", EXAMPLE, "--law", "views_alias", "--law", "metadata_guarded", "--examples", "2"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "ok       views_alias       3 examples",
        "skipped  metadata_guarded  it has no number, flag or string that can be varied and affects results",
        "",
        "1 hold, 0 fail, 1 do not apply",
    ]
    assert not (tmp_path / ".hypothesis").exists()


@pytest.mark.parametrize("source", ["faulty.py", "faulty"])
def test_a_broken_law_gives_status_1(source, capsys):
    assert main(["check", f"{source}:Forgetful.of", "--law", "serialisation_keeps_everything"]) == 1
    printed = capsys.readouterr().out
    assert printed.startswith("FAILED   serialisation_keeps_everything  after y = torch.load")
    assert "example: x = factory(<shape (1,)" in printed
    assert "cure:" in printed


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["faulty.py"], "is not FILE_OR_MODULE:FACTORY"),
        (["absent.py:make"], "no such file: absent.py"),
        (["absent:make"], "No module named 'absent'"),
        (["unloadable.py:make"], "No module named 'no_such_package'"),
        (["faulty.py:make"], "has no 'make'; it defines Forgetful"),
        (["faulty.py:number"], "number is of type int, not a function"),
        (["torch:clone"], "not an instance of a tensor subclass"),
        ([EXAMPLE, "--law", "views"], "no law is named 'views'"),
        ([EXAMPLE, "--backend", "fast"], "no backend named 'fast'"),
        ([EXAMPLE, "--examples", "0"], "at least 1"),
    ],
)
def test_what_cannot_run_gives_status_2(words, message, capsys):
    assert main(["check", *words]) == 2
    assert message in capsys.readouterr().err


def test_the_missing_extra_gives_status_2(monkeypatch, capsys):
    for name in [name for name in sys.modules if name.startswith("dynamo_subclass_fix.testing.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delitem(vars(testing), "LAWS", raising=False)
    monkeypatch.setitem(sys.modules, "hypothesis", None)
    assert main(["check", EXAMPLE]) == 2
    assert "pip install hypothesis" in capsys.readouterr().err


@pytest.mark.slow
def test_every_law_from_the_command_line():
    run = run_python("-m", "dynamo_subclass_fix", "check", EXAMPLE)
    assert (run.returncode, run.stdout.splitlines()[-1]) == (0, "20 hold, 0 fail, 2 do not apply"), run.stderr
