import re
import runpy

import pytest

from dynamo_subclass_fix.torch_api.causes import Cause
from harness import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_generated_parts_are_current():
    pages = runpy.run_path(str(ROOT / "tools" / "generate_docs.py"))["pages"]()
    stale = [page.name for page, text in pages.items() if page.read_text(encoding="utf-8") != text]
    assert stale == [], "run python tools/generate_docs.py"


def test_each_refusal_stands_in_a_table():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert [cause.label for cause in Cause if text.count(f"| `{cause.label}` |") != 1] == []


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def exists(link, page):
    file, _, anchor = link.partition("#")
    target = page.parent / file if file else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"))
    assert [link for link in re.findall(r"\]\((?!http)([^)]+)\)", prose) if not exists(link, page)] == []


def test_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if page.relative_to(ROOT).as_posix() not in readme] == []
