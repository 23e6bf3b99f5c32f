"""The rules of docs/architecture.md that a reader could not check at a glance."""

import ast
import re

import pytest

from harness import ROOT

PACKAGE = ROOT / "src" / "dynamo_subclass_fix"
#: A package may import only those in rows above its own.
LAYERS = [
    ["patching"],
    ["catalogue", "compat"],
    ["switches", "tracing", "opaque_ops"],
    ["protocol"],
    ["integrations"],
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
def test_only_compat_tests_the_torch_release(pattern):
    found = [
        path for path in SOURCES if layer_of(path) != "compat" and re.search(pattern, path.read_text(encoding="utf-8"))
    ]
    assert found == []
