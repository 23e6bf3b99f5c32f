"""Write the parts of the docs that come from the source: the list of patches, and the tables of refusals."""

from pathlib import Path

from dynamo_subclass_fix.fixes import PATCHES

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


def page():
    return HEAD + "".join(map(section, PATCHES))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
