"""Whether a library's code is still as a patch expects it. The source is read, so nobody's wrappers hide it."""

from __future__ import annotations

import ast
import hashlib
import importlib.machinery
import importlib.util
from collections.abc import Iterator

from dynamo_subclass_fix.patching.patch import LibraryCode

_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)
_WITHOUT_EFFECT = ("annotation", "returns", "type_comment", "kind", "ctx")


def has_changed(code: LibraryCode) -> bool:
    return fingerprint_of(code.module, code.name) != code.fingerprint


def fingerprint_of(module: str, name: str) -> str | None:
    """The same on each Python, whatever the layout, comments, docstrings and annotations. None without a source."""
    found: list[ast.Module | ast.FunctionDef | ast.ClassDef] = [ast.parse(_source_of(module))]
    for part in name.split("."):
        found = [node for owner in found for node in owner.body if isinstance(node, _DEFINITIONS) and node.name == part]
    return hashlib.sha256(" ".join(_tokens(found)).encode()).hexdigest()[:12] if found else None


def _source_of(module: str) -> str:
    """Nothing is imported for it, as this runs in the middle of the user's imports."""
    package, *parts = module.split(".")
    spec = importlib.util.find_spec(package)
    for part in parts:
        folders = list(map(str, spec.submodule_search_locations or ())) if spec else []  # A lazy package has paths.
        spec = importlib.machinery.PathFinder.find_spec(part, folders)
    return (spec and spec.loader.get_source(spec.name)) or ""  # type: ignore[union-attr]


def _tokens(node: object) -> Iterator[str]:
    """`ast.dump` would do, but it differs between releases of Python."""
    if isinstance(node, ast.Constant):
        yield ascii(node.value)
    elif isinstance(node, ast.AST):
        yield f"{type(node).__name__}("
        for field, value in ast.iter_fields(node):
            if field not in _WITHOUT_EFFECT and value not in (None, []):
                yield f"{field}="
                yield from _tokens(value)
        yield ")"
    elif isinstance(node, list):
        for item in node:
            if not (isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant)):
                yield from _tokens(item)
    else:
        yield ascii(node)
