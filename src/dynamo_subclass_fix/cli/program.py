"""The user's program as `run` and `explain` take it: checked first, then started in a Python of its own."""

from __future__ import annotations

import argparse
import importlib.util
import os
import pkgutil
import subprocess
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import NamedTuple

from dynamo_subclass_fix.cli.errors import UsageError

_STARTUP = Path(__file__).resolve().parent / "startup"


def add_program_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module, as in `python -m`")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the script or module, and then its own arguments")


def command_for(args: argparse.Namespace) -> list[str]:
    """The command line that runs the program with this interpreter and its options."""
    words = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not words:
        raise UsageError("no program given: name a script, or a module after -m")
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise UsageError("Python's options -I, -E and -S would keep the patches out of the program; leave them out")
    if args.is_module:
        _check_module(words[0])
    else:
        _check_script(words[0])
    options = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    # That passes on only some of the -X options.
    options += [f"-X{name}" if value is True else f"-X{name}={value}" for name, value in sys._xoptions.items()]
    if getattr(sys.__stdout__, "write_through", False):
        options.append("-u")
    return [sys.executable, *options, "-m" if args.is_module else "--", *words]


def environment_for(recordings: str | None = None, comparing: bool = False) -> dict[str, str]:
    """An environment in which each new process of this Python starts patched. It is watched if given a folder."""
    environment = {**os.environ, "_DYNAMO_SUBCLASS_FIX_PREFIX": sys.prefix}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    if recordings is not None:
        environment["_DYNAMO_SUBCLASS_FIX_RECORDINGS"] = recordings
        environment["_DYNAMO_SUBCLASS_FIX_COMPARING"] = str(int(comparing))
    return environment


def _check_script(script: str) -> None:
    path = os.path.join(script, "__main__.py") if os.path.isdir(script) else script
    if not os.path.exists(path):
        raise UsageError(f"cannot run {script}: no such file{'' if path == script else f' as {path}'}")
    if not os.access(path, os.R_OK):
        raise UsageError(f"cannot run {script}: permission denied")


def _check_module(name: str) -> None:
    """Finds the module without importing its packages, whose code must run once only."""
    top, *rest = parts = name.split(".")
    if not all(parts):
        raise UsageError(f"cannot run {name}: that is not a module's name")
    found = _find(top, [os.getcwd()])
    if (found is None or found.is_namespace) and top != "__main__":
        found = _describe(importlib.util.find_spec(top), found)
    for part in rest:
        found = found and _find(part, found.folders or [])
    if found is None:
        raise UsageError(f"cannot run {name}: no such module")
    if found.folders is not None and _find("__main__", found.folders) is None:
        raise UsageError(f"cannot run {name}: it is a package without __main__.py")


class _Module(NamedTuple):
    #: Where a package's submodules are.
    folders: list[str] | None
    is_namespace: bool


def _find(name: str, folders: list[str]) -> _Module | None:
    found = None
    for finder in filter(None, map(pkgutil.get_importer, folders)):
        if found is None or found.is_namespace:
            found = _describe(finder.find_spec(name), found)
    return found


def _describe(spec: ModuleSpec | None, namespace: _Module | None) -> _Module | None:
    """A namespace package that was found earlier gives way to a module, and joins another namespace package."""
    if spec is None:
        return namespace
    folders = None if spec.submodule_search_locations is None else list(spec.submodule_search_locations)
    if spec.origin is None and folders is not None:
        return _Module([*((namespace and namespace.folders) or []), *folders], is_namespace=True)
    return _Module(folders, is_namespace=False)
