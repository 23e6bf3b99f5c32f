"""What is promised to users is written down, and loads."""

import importlib
import pydoc
import re

import pytest

import dynamo_subclass_fix
from dynamo_subclass_fix.torch_api.release import RELEASE
from harness import ROOT, needs_torch, run_python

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


def test_help_describes_each_name_that_loads():
    text = pydoc.plain(pydoc.render_doc(dynamo_subclass_fix))
    assert "watch(" in text
    assert ("class TraceableTensor(" in text) == (RELEASE >= (2, 4))


def test_help_works_without_torch():
    program = "import sys; sys.modules['torch'] = None; import dynamo_subclass_fix; help(dynamo_subclass_fix)"
    done = run_python("-c", program)
    assert (done.returncode, done.stderr) == (0, "")
    assert "revert(" in done.stdout


def test_help_on_the_test_kit_works_without_its_extra():
    program = "import sys; sys.modules['hypothesis'] = None; import dynamo_subclass_fix.testing as kit; help(kit)"
    done = run_python("-c", program)
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(RELEASE >= (2, 1), reason="it loads from torch 2.1 on")
def test_opaque_names_the_release_that_it_needs():
    with pytest.raises(RuntimeError, match="torch 2.1 or later"):
        dynamo_subclass_fix.opaque
