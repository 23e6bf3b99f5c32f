"""A library under a version number that we have never seen, with its code unchanged and then changed."""

import importlib.util
import json
import os
import re
import shutil
from pathlib import Path

import pytest
from expecttest import assert_expected_inline
from packaging.specifiers import SpecifierSet

from dynamo_subclass_fix.fixes import PATCHES
from dynamo_subclass_fix.patching.fingerprints import fingerprint_of, has_changed
from dynamo_subclass_fix.patching.patch import LibraryCode
from dynamo_subclass_fix.patching.registry import PatchWarning
from dynamo_subclass_fix.patching.versions import installed_version
from harness import run_python

PROGRAM = """
import json, warnings
with warnings.catch_warnings(record=True) as seen:
    warnings.simplefilter("always")
    import dynamo_subclass_fix, torch, bitsandbytes
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    before = len([w for w in seen if "dynamo_subclass_fix" in str(w.message)])
    for size in (64, 128):
        layer = bitsandbytes.nn.Linear4bit(size, 64, quant_type="nf4").to("cpu")
        torch.compile(lambda x: layer(x), backend="eager")(torch.ones(2, size))
off = [p.name for p in dynamo_subclass_fix.status() if p.name.startswith("bitsandbytes") and p.state == "skipped"]
print(json.dumps([off, before, [str(w.message) for w in seen if "dynamo_subclass_fix" in str(w.message)]]))
"""


def is_newest_tested(patch, package):
    return any(clause.version == installed_version(package) for clause in SpecifierSet(patch.supported[package]))


def test_fingerprints_are_those_of_the_newest_tested_releases():
    checked = [code for patch in PATCHES for code in patch.relies_on if is_newest_tested(patch, code.package)]
    if not checked:
        pytest.skip("no library is at its newest tested release")
    assert [code.name for code in checked if has_changed(code)] == []


def test_each_ceiling_on_a_library_comes_with_code_to_check():
    for patch in PATCHES:
        capped = {package for package, releases in patch.supported.items() if "<" in releases} - {"torch"}
        is_cured_upstream = any("<" in patch.needed.get(package, "") for package in capped)
        assert is_cured_upstream or (capped == {code.package for code in patch.relies_on}), patch.name


@pytest.mark.parametrize(
    ("definition", "is_same"),
    [
        ('def greet(name: str) -> str:\n    """Says hello."""\n    return ("hello "  # kindly\n + name)', True),
        ("def greet(name): return 'hi ' + name", False),
        ("def greet(name, loud=False): return 'hello ' + name", False),
        ("def salute(name): return 'hello ' + name", False),
    ],
)
def test_patch_goes_on_past_the_ceiling_unless_its_code_has_changed(toy, recwarn, definition, is_same):
    code = LibraryCode(toy.name, "greet", fingerprint_of(toy.name, "greet"))
    (toy.folder / f"{toy.name}.py").write_text(f"__version__ = '99.0'\n{definition}\n")
    toy.load()
    (entry,) = toy.registry(toy.patch(relies_on=(code,))).status()
    assert (entry.state == "applied", len([w for w in recwarn if w.category is PatchWarning])) == (is_same, not is_same)
    assert is_same or entry.reason == f"{toy.name} 99.0 has changed greet"


def run_with_future_bitsandbytes(folder, *changed_methods):
    if installed_version("bitsandbytes") != "0.51.0":
        pytest.skip("this needs the newest tested bitsandbytes")
    source = Path(importlib.util.find_spec("bitsandbytes").origin).parent
    copy = shutil.copytree(source, folder / source.name, ignore=shutil.ignore_patterns("*_cuda*.so", "*_rocm*.so"))
    edits = [("__init__.py", r'__version__ = ".*"', '__version__ = "0.99.0"')]
    edits += [("nn/modules.py", rf"(    def {name}\(.*\n)", r"\1        _ = 0\n") for name in changed_methods]
    for file, old, new in edits:
        text, count = re.subn(old, new, (copy / file).read_text(encoding="utf-8"))
        assert count
        (copy / file).write_text(text, encoding="utf-8")
    result = run_python("-c", PROGRAM, PYTHONPATH=os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")]))
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def test_unchanged_bitsandbytes_keeps_every_patch(tmp_path):
    assert run_with_future_bitsandbytes(tmp_path) == [[], 0, []]


def test_changed_bitsandbytes_warns_once_of_just_the_patches_that_the_program_needs(tmp_path):
    off, before_use, (warning,) = run_with_future_bitsandbytes(tmp_path, "set_compute_type", "init_8bit_state")
    assert (off, before_use) == (["bitsandbytes-compute-dtype", "bitsandbytes-int8"], 0)
    assert_expected_inline(
        warning,
        """\
dynamo_subclass_fix: this program is compiled without
- bitsandbytes-compute-dtype (bitsandbytes 0.99.0 has changed Linear4bit.set_compute_type): expect a second compilation, and graph breaks under checkpointing.
`python -m dynamo_subclass_fix status` lists every patch.""",  # noqa: E501
    )


def test_code_is_found_in_a_package_whose_folders_are_paths(monkeypatch):
    expected, spec = fingerprint_of("json.decoder", "JSONDecoder"), importlib.util.find_spec("json")
    monkeypatch.setattr(spec, "submodule_search_locations", list(map(Path, spec.submodule_search_locations)))
    assert fingerprint_of("json.decoder", "JSONDecoder") == expected is not None
