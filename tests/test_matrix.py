"""The environments of noxfile.py reach every patch, and their tools do not move."""

import runpy
import sys
from unittest import mock

import pytest
from packaging.requirements import Requirement

from dynamo_subclass_fix.fixes import PATCHES
from dynamo_subclass_fix.patching import versions
from harness import ROOT, packages_of

with mock.patch.dict(sys.modules, nox=mock.Mock()):  # Only the tables are read, so nox need not be installed.
    NOXFILE = runpy.run_path(str(ROOT / "noxfile.py"))


def versions_of(requirements, python="3.11"):
    """The version of each package that the requirements install on that Python. Each must name exactly one."""
    found = {}
    for requirement in map(Requirement, requirements):
        if requirement.marker is None or requirement.marker.evaluate({"python_version": python}):
            assert [clause.operator for clause in requirement.specifier] == ["=="], f"{requirement} is not pinned"
            assert requirement.name not in found, f"{requirement.name} is pinned twice"
            found[requirement.name] = str(requirement.specifier).removeprefix("==")
    return found


def environments():
    for release, (version, _, libraries) in NOXFILE["RELEASES"].items():
        installed = {"torch": version, "dynamo_subclass_fix": "0", **versions_of(libraries)}
        if "transformers" in installed:
            installed["safetensors"] = "0"  # It comes with transformers, and no patch asks for a version of it.
        yield installed
        _, sides = NOXFILE["SIDE_INSTALLS"].get(release, (None, []))
        yield from ({**installed, "bitsandbytes": side} for side in sides)


def is_applied(patch, installed):
    with mock.patch.object(versions, "installed_version", installed.get):
        is_wanted = packages_of(patch) <= set(installed) and versions.gate(patch, force=False) is None
    return is_wanted and all(is_applied(other, installed) for other in PATCHES if other.name in patch.requires)


def test_each_patch_is_applied_in_some_environment():
    assert [patch.name for patch in PATCHES if not any(is_applied(patch, each) for each in environments())] == []


def test_each_release_of_bitsandbytes_is_in_some_environment():
    found = {versions.major_and_minor(each["bitsandbytes"]) for each in environments() if "bitsandbytes" in each}
    assert found >= {(0, minor) for minor in range(43, 52)}


@pytest.mark.parametrize("python", ["3.9", "3.10", "3.11", "3.12", "3.13"])
def test_tools_are_pinned(python):
    assert "ruff" in versions_of(NOXFILE["LINTERS"], python)
    for _, _, libraries in NOXFILE["RELEASES"].values():
        assert {"pytest", "numpy", "setuptools"} <= set(versions_of([*libraries, *NOXFILE["TEST_TOOLS"]], python))


def test_programs_of_the_support_table_exist():
    assert [path for path in NOXFILE["PROGRAMS"] if path.startswith("tests/") and not (ROOT / path).exists()] == []
