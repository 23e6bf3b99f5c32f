"""The rules of docs/architecture.md that a reader could not check at a glance."""

import ast
import collections
import re

import pytest

from dynamo_subclass_fix.fixes import PATCHES
from dynamo_subclass_fix.torch_api.causes import Cause
from harness import ROOT

PACKAGE = ROOT / "src" / "dynamo_subclass_fix"
#: A package may import only those in rows above its own.
LAYERS = [
    ["patching", "lazy_names"],
    ["torch_api"],
    ["tracing"],
    ["opaque_ops"],
    ["protocol", "deferred_output"],
    ["exporting"],
    ["fixes"],
    ["switches"],
    ["diagnosis"],
    ["testing"],
    ["cli"],
    ["__main__"],
]
RANK = {name: rank for rank, row in enumerate(LAYERS) for name in row}
SOURCES = [path for path in sorted(PACKAGE.rglob("*.py")) if path != PACKAGE / "__init__.py"]


def layer_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            assert not getattr(node, "level", 0), f"{path}: relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, layer, *_ = [*(prefix + alias.name).split("."), None]
                if package == PACKAGE.name and layer in RANK:
                    yield layer


def test_imports_point_one_way():
    upward = [
        f"{path.relative_to(PACKAGE)} imports {layer}"
        for path in SOURCES
        for layer in imported_layers(path)
        if layer != layer_of(path) and RANK[layer] >= RANK[layer_of(path)]
    ]
    assert upward == []


@pytest.mark.parametrize("pattern", [r"\bRELEASE\b", r"torch\.__version__\s*[<>=.]"])
def test_only_torch_api_and_old_releases_test_the_release(pattern):
    others = [path for path in SOURCES if layer_of(path) != "torch_api" and path.stem != "old_releases"]
    assert [path for path in others if re.search(pattern, path.read_text(encoding="utf-8"))] == []


def test_each_patch_has_a_module_of_its_name_and_no_other_module_is_a_patch():
    installing = [path for path in SOURCES if re.search(r"(?m)^def install\(", path.read_text(encoding="utf-8"))]
    modules = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts) for path in installing}
    assert modules == {patch.module for patch in PATCHES}


def test_each_file_or_folder_in_the_tests_of_fixes_bears_the_name_of_a_patch():
    folder = ROOT / "tests" / "fixes"
    found = {path.relative_to(folder).parts[0] for path in folder.rglob("*.py")} - {"conftest.py"}
    assert found - {name for patch in PATCHES for name in (f"test_{patch.stem}.py", patch.stem)} == set()


def test_a_patch_requires_earlier_patches_only():
    names = [patch.name for patch in PATCHES]
    assert [patch.name for index, patch in enumerate(PATCHES) if set(patch.requires) - set(names[:index])] == []


def test_no_two_classes_share_a_name():
    found = [
        name for path in SOURCES for name in re.findall(r"(?m)^class ([A-Z]\w*)", path.read_text(encoding="utf-8"))
    ]
    assert [name for name, count in collections.Counter(found).items() if count > 1] == []


def test_each_cause_is_used():
    source = "".join(path.read_text(encoding="utf-8") for path in SOURCES)
    assert [name for name in Cause.__members__ if not re.search(rf"\bCause\.{name}\b", source)] == []


def newer_than_python_3_9(path):
    """The two such forms that ruff lets pass: `table[name := value]`, and a union with None that is evaluated."""
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    annotations = (getattr(node, field, None) for node in nodes for field in ("annotation", "returns"))
    unevaluated = {part for annotation in filter(None, annotations) for part in ast.walk(annotation)}
    for node in nodes:
        is_union = isinstance(node, ast.BinOp) and node not in unevaluated and ast.unparse(node).endswith("| None")
        if is_union or (isinstance(node, ast.Subscript) and isinstance(node.slice, ast.NamedExpr)):
            yield f"{path.relative_to(PACKAGE)}:{node.lineno}"


def test_source_runs_on_the_oldest_python():
    assert [place for path in SOURCES for place in newer_than_python_3_9(path)] == []
