"""Write the parts of the docs that come from the source: the list of patches, and the tables of refusals."""

import re
from pathlib import Path

from dynamo_subclass_fix.fixes import PATCHES
from dynamo_subclass_fix.torch_api.causes import Cause, Topic

DOCS = Path(__file__).resolve().parent.parent / "docs"
HEAD = """\
# The patches

Search this page for the message that you see. `python -m dynamo_subclass_fix status` shows which patches your
environment gets, and [the reference](reference.md) how to switch one off. Each reproducer fails on stock torch and
passes with its patch. `python tools/generate_docs.py` writes this page from the patches' declarations.
"""


def releases(specifiers):
    return ", ".join(f"`{package}{specifier}`" for package, specifier in specifiers.items())


def as_code(text):
    return f"`` {text} ``" if "`" in text else f"`{text}`"


def section(patch):
    reproducer = f"patches/{patch.stem}.py"
    facts = {
        "Without it": ", or ".join(map(as_code, patch.symptom.splitlines())),
        "Runs on": releases(patch.supported),
        "Needed on": releases(patch.needed),
        "Requires": ", ".join(f"[{name}](#{name})" for name in patch.requires),
        "Upstream": patch.upstream and f"<{patch.upstream}>",
        "Reproducer": f"[{reproducer}](../{reproducer})",
    }
    lines = "".join(f"- {label}: {fact}\n" for label, fact in facts.items() if fact)
    return f"\n## {patch.name}\n\n{patch.cures}\n\n{lines}"


def refusals(topic):
    rows = [f"| `{cause.label}` | {cause.summary} | {cause.advice} |\n" for cause in Cause if cause.topic is topic]
    return "| refusal | the program | what to do |\n| --- | --- | --- |\n" + "".join(rows)


def with_refusals(text):
    """Fill each place that is marked with a topic."""
    place = r"(?s)(<!-- refusals: (\w+) -->\n).*?(<!-- end of refusals -->)"
    return re.sub(place, lambda found: f"{found[1]}\n{refusals(Topic[found[2].upper()])}\n{found[3]}", text)


def pages():
    """Each page as it should be."""
    texts = {page: with_refusals(page.read_text(encoding="utf-8")) for page in DOCS.glob("*.md")}
    return {**texts, DOCS / "patches.md": HEAD + "".join(map(section, PATCHES))}


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")
