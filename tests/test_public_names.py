"""What is promised to users is written down, and loads."""

import importlib
import re

import pytest

from harness import ROOT, needs_torch

REFERENCE = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")


@needs_torch(2, 4, "some names refuse to load")
@pytest.mark.parametrize("part", ["", ".diagnosis", ".testing", ".testing.fixtures", ".testing.strategies"])
def test_reference_lists_each_public_name(part):
    module = importlib.import_module(f"dynamo_subclass_fix{part}")
    assert [name for name in module.__all__ if not hasattr(module, name)] == []
    assert [name for name in module.__all__ if not re.search(rf"[`.]{name}(\(\))?`", REFERENCE)] == []


def test_reference_lists_each_environment_variable():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "src").rglob("*.py"))
    variables = set(re.findall(r'"(DYNAMO_SUBCLASS_FIX\w*)"', source))
    assert variables == set(re.findall(r"`(DYNAMO_SUBCLASS_FIX\w*)=", REFERENCE))
