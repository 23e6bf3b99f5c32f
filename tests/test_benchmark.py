"""The parts of tools/benchmark that do not depend on timing."""

import importlib
from xml.etree import ElementTree

import pytest

from harness import ROOT


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools" / "benchmark")
    return importlib.import_module


def test_page_has_a_place_for_every_section(tool):
    page = (ROOT / "docs" / "performance.md").read_text(encoding="utf-8")
    assert [name for name in tool("sections").SECTIONS if f"<!-- end of {name} -->" not in page] == []


def test_writing_replaces_only_that_releases_table(tool, tmp_path):
    report, page = tool("report"), tmp_path / "page.md"
    page.write_text("before\n\n<!-- end of speed -->\n\nafter\n")
    for release, cell in (("2.1", "stale"), ("2.16", "other"), ("2.1", "fresh")):
        report.write(page, "speed", release, report.Table(["title"], [[cell]], {"time": {"eager": 1.0}}))
    text = page.read_text()
    assert "stale" not in text
    assert text.index("before") < text.index("fresh") < text.index("other") < text.index("after")
    assert "eager" in ElementTree.parse(tmp_path / "page-2.1.svg").getroot().itertext()


def test_variants_take_turns_and_are_compared_round_by_round(tool):
    workers, clock = tool("workers"), iter(range(1, 100))
    samples = workers.take_turns("test", {"a": clock.__next__, "b": clock.__next__}, rounds=3)
    assert samples == {"a": [3, 6, 7], "b": [4, 5, 8]}
    assert workers.Spread.of_ratios([2, 30, 400], [1, 10, 100]) == (3, 2.5, 3.5)
