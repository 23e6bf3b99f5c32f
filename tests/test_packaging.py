"""What a user gets from `pip install`."""

import email
import zipfile

import pytest
from packaging.requirements import Requirement

from harness import ROOT

backend = pytest.importorskip("hatchling.build")


@pytest.fixture
def wheel(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    with zipfile.ZipFile(tmp_path / backend.build_wheel(str(tmp_path))) as archive:
        yield archive


def test_wheel_holds_every_source_file_and_no_other(wheel):
    source = ROOT / "src"
    files = {path.relative_to(source).as_posix() for kind in ("py", "cpp") for path in source.rglob(f"*.{kind}")}
    assert "dynamo_subclass_fix/cli/startup/sitecustomize.py" in files
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == {*files, "dynamo_subclass_fix/py.typed"}


def test_installing_moves_no_pin(wheel):
    (name,) = [name for name in wheel.namelist() if name.endswith(".dist-info/METADATA")]
    requirements = map(Requirement, email.message_from_bytes(wheel.read(name)).get_all("Requires-Dist"))
    required = {item.name: str(item.specifier) for item in requirements if "extra ==" not in str(item.marker)}
    assert required == {"torch": ">=2.0", "packaging": ""}
