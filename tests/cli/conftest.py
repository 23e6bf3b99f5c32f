import textwrap

import pytest


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Writes a file in a fresh working directory, and returns its name."""
    monkeypatch.chdir(tmp_path)

    def write(source, name="program.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(source).lstrip("\n"))
        return name

    return write
