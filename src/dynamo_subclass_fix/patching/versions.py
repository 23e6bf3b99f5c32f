"""Which release of a package is installed, and whether a patch is for it."""

from __future__ import annotations

import importlib.metadata
import re
import sys

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from dynamo_subclass_fix.patching.fingerprints import has_changed
from dynamo_subclass_fix.patching.patch import Obstacle, Patch, State
from dynamo_subclass_fix.patching.settings import MODE_VARIABLE


def release_of(version: str) -> Version | None:
    """The release that a build belongs to: nightlies and vendor builds count as the release that they name."""
    numbers = re.match(r"v?(\d+(\.\d+)*)", version.strip())
    return Version(numbers[1]) if numbers else None


def major_and_minor(version: str) -> tuple[int, int]:
    """A version that cannot be read counts as newer than any."""
    release = release_of(version)
    return (release.major, release.minor) if release else (999, 0)


def installed_version(package: str) -> str | None:
    """The version of the imported package, or else of the one that would be imported."""
    version = getattr(sys.modules.get(package), "__version__", None)
    if isinstance(version, str):
        return str(version)
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def gate(patch: Patch, force: bool) -> Obstacle | None:
    """Why the patch is not for the installed releases, if it is not. A package that is absent decides nothing."""
    for package, specifier in patch.needed.items():
        version = installed_version(package)
        release = release_of(version or "")
        if release is not None and release not in SpecifierSet(specifier):
            return Obstacle(State.NOT_NEEDED, f"only {package}{specifier} has the fault; this is {version}")
    for package in patch.supported:
        version = installed_version(package)
        problem = None if version is None else _unsupported(patch, package, version, force)
        if problem is not None:
            return Obstacle(State.SKIPPED, problem, package)
    return None


def _unsupported(patch: Patch, package: str, version: str, force: bool) -> str | None:
    release, supported = release_of(version), SpecifierSet(patch.supported[package])
    broken = [clause for clause in supported if release is None or not clause.contains(release)]
    if not broken:
        return None
    if release is not None and any(clause.operator not in ("<", "<=") for clause in broken):
        return f"not available on {package} {version}: needs {package}{','.join(map(str, broken))}"
    if force:
        return None
    if relied_on := [code for code in patch.relies_on if code.package == package]:
        changed = [code.name for code in relied_on if has_changed(code)]
        return f"{package} {version} has changed {' and '.join(changed)}" if changed else None
    tested = ",".join(sorted(map(str, supported), reverse=True))
    return f"{package} {version} is beyond the tested releases ({tested}); {MODE_VARIABLE}=force tries it anyway"
