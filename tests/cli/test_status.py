import os
import subprocess
import sys

import packaging
import pytest

from dynamo_subclass_fix.cli import status
from dynamo_subclass_fix.cli.main import COMMANDS, main
from dynamo_subclass_fix.fixes import PATCHES
from dynamo_subclass_fix.patching.patch import Patch
from dynamo_subclass_fix.patching.registry import Registry
from harness import ROOT, run_python


@pytest.fixture
def registry_for(tmp_path, monkeypatch):
    """Builds a registry whose one patch targets a library with the given source."""
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "toy_cure.py").write_text("def install(seams): pass")
    built = []

    def build(source, supported=None):
        if source is not None:
            (tmp_path / "toy_library.py").write_text(source)
        patch = Patch("toy", "Cures toys.", "", ("toy_library",), supported or {}, module="toy_cure")
        built.append(Registry([patch], on_switch=lambda: None))
        built[-1].switch(frozenset({"toy"}))
        monkeypatch.setattr(status, "registry", built[-1])

    yield build
    for registry in built:
        registry.switch(frozenset())
    for name in ("toy_cure", "toy_library"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("source", "row"),
    [
        ("print('a banner')", "toy  applied  to toy_library"),
        (None, "toy  waiting  toy_library is not installed"),
        ("raise OSError('no CUDA\\nmore')", "toy  waiting  toy_library cannot be imported: OSError: no CUDA"),
    ],
)
def test_status_shows_the_state_after_importing_the_target(registry_for, capsys, source, row):
    registry_for(source)
    assert main(["status"]) == 0
    assert capsys.readouterr().out.splitlines()[1:] == [row]


def test_status_imports_nothing_for_a_patch_that_is_out_of_range(registry_for, capsys):
    registry_for("", supported={"torch": ">=99"})
    assert main(["status", "--verbose"]) == 0
    row, cures = capsys.readouterr().out.splitlines()[1:]
    assert row.startswith("toy  skipped  not available on torch")
    assert cures.strip() == "Cures toys."
    assert "toy_library" not in sys.modules


def test_status_works_without_torch(tmp_path):
    (tmp_path / "packaging").symlink_to(packaging.__path__[0])
    (tmp_path / "dynamo_subclass_fix").symlink_to(ROOT / "src" / "dynamo_subclass_fix")
    done = run_python("-S", "-OO", "-Werror", "-m", "dynamo_subclass_fix", "status", cwd=tmp_path, PYTHONPATH="")
    assert (done.returncode, done.stderr) == (0, "")
    header, *rows = done.stdout.splitlines()
    assert header.endswith("torch not installed")
    assert [row.split()[0] for row in rows] == [patch.name for patch in PATCHES]
    assert all("is not installed" in row for row in rows)


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_reader_that_leaves_early_causes_no_traceback(unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    environment = {**os.environ, "DYNAMO_SUBCLASS_FIX": "off", "PYTHONUNBUFFERED": unbuffered}
    with open(writer, "wb") as pipe:
        command = [sys.executable, "-m", "dynamo_subclass_fix", "status"]
        done = subprocess.run(command, env=environment, stdout=pipe, stderr=subprocess.PIPE, check=False)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize("words", [[], ["statsu"], ["--nonsense"], ["status", "--nonsense"], ["status", "extra"]])
def test_a_bad_command_line_gets_one_line_and_status_2(words, capsys):
    assert main(words) == 2
    output = capsys.readouterr()
    assert output.out == ""
    assert len(output.err.splitlines()) == 1
    assert (words[-1] if words else "no command") in output.err


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: dynamo-subclass-fix {command} ")
