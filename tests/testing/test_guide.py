"""The code in docs/subclass-authors.md runs as printed, and so do the examples."""

import collections
import re
import runpy
import sys

import pytest

from dynamo_subclass_fix.torch_api.release import RELEASE
from harness import ROOT, needs_torch, run_on_ranks, run_python

pytestmark = needs_torch(2, 4, "there is no flatten protocol to build on")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Each block goes to the file that its first line names, or else to script.py."""
    files = collections.defaultdict(str)
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/subclass-authors.md").read_text(), re.DOTALL):
        name = re.match(r"# (\w+\.py)\n", block)
        files[name[1] if name else "script.py"] += block
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("int8_weight", None)


def test_the_script_and_the_graph(project):
    runpy.run_path(str(project / "script.py"))
    runpy.run_path(str(project / "test_int8_weight.py"))["test_linear_never_builds_the_scaled_weight"]()


def test_saving(project, monkeypatch):
    pytest.importorskip("safetensors")
    monkeypatch.chdir(project)
    runpy.run_path("saving.py")


@needs_torch(2, 6, "subclass weights are not exported")
def test_exporting(project, monkeypatch):
    monkeypatch.chdir(project)
    runpy.run_path("exporting.py")


@needs_torch(2, 6, "`fully_shard` is not public")
def test_sharding(project):
    done = run_on_ranks(2, "sharding.py", cwd=project)
    assert done.returncode == 0, done.stderr
    assert (project / "checkpoint" / ".metadata").exists()


def test_the_laws_that_need_no_compiler(project):
    test = runpy.run_path(str(project / "test_int8_weight.py"))["test_laws"]
    for case in test.pytestmark[0].args[1]:
        if not case.values[0]._compiles:
            test(*case.values)


@pytest.mark.slow
def test_the_test_file_under_pytest(project):
    run = run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", cwd=project)
    assert re.search(rf"\b{23 if RELEASE >= (2, 6) else 22} passed\b", run.stdout), run.stdout


@pytest.mark.parametrize("name", ["packed_int4.py", "trainable_split.py"])
def test_example_is_short_and_runs(name, capsys):
    path = ROOT / "examples" / name
    assert len(path.read_text().splitlines()) < 50
    runpy.run_path(str(path))["main"]()
    printed = capsys.readouterr().out
    assert "Weight(shape=" in printed
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert not losses or losses[-1] < losses[0] / 100
