"""`status`: each patch's state in a program that imports everything that can be patched."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import importlib.util
import sys
import warnings
from collections.abc import Sequence

from dynamo_subclass_fix import __version__
from dynamo_subclass_fix.patching.patch import PatchStatus, State
from dynamo_subclass_fix.patching.registry import PatchWarning, Registry
from dynamo_subclass_fix.patching.versions import installed_version
from dynamo_subclass_fix.switches import registry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-v", "--verbose", action="store_true", help="also say what each patch cures")


def run(args: argparse.Namespace) -> int:
    statuses = settled_statuses(registry)
    print(f"dynamo-subclass-fix {__version__}, torch {installed_version('torch') or 'not installed'}")
    print(*table(statuses, args.verbose), sep="\n")
    return 0


def settled_statuses(patches: Registry) -> list[PatchStatus]:
    """The states once every installed target is imported. A patch that still waits says why it must."""
    problems = {}
    # Libraries print banners as they load, and the table says all that our own warning would.
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.simplefilter("ignore", PatchWarning)
        for entry in patches.status():
            if entry.state is State.WAITING and (problem := import_all(patches.patches[entry.name].targets)):
                problems[entry.name] = problem
    return [
        entry._replace(reason=problems.get(entry.name, entry.reason)) if entry.state is State.WAITING else entry
        for entry in patches.status()
    ]


def import_all(modules: Sequence[str]) -> str | None:
    """Returns what went wrong, if anything did."""
    for package in (module.partition(".")[0] for module in modules):
        if sys.modules.get(package) is None and importlib.util.find_spec(package) is None:
            return f"{package} is not installed"
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:  # noqa: BLE001 - shown in the table; a broken library may raise anything
            first_line = str(error).strip().partition("\n")[0]
            return f"{module} cannot be imported: {type(error).__name__}: {first_line}"
    return None


def table(statuses: Sequence[PatchStatus], verbose: bool = False) -> list[str]:
    name_width = max((len(entry.name) for entry in statuses), default=0)
    state_width = max((len(entry.state.value) for entry in statuses), default=0)
    lines = []
    for entry in statuses:
        lines.append(f"{entry.name:{name_width}}  {entry.state.value:{state_width}}  {entry.details}")
        if verbose:
            lines.append(f"    {entry.cures}")
    return lines
