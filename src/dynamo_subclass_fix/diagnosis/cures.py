"""Which of the patches that are off would cure a finding."""

from __future__ import annotations

import linecache
from collections.abc import Collection, Sequence
from pathlib import PurePath

from dynamo_subclass_fix.diagnosis.compile_events import Frame
from dynamo_subclass_fix.patching.patch import Patch, PatchStatus, State
from dynamo_subclass_fix.switches import registry

CURE_OPENING = "Run with the patch"


def patches_off() -> list[PatchStatus]:
    return [patch for patch in registry.status() if patch.state in (State.SKIPPED, State.FAILED)]


def describe_stack(stack: Sequence[Frame]) -> str:
    """A line for each frame, with its file, its function and its source."""
    lines = (
        f"{PurePath(file).as_posix()} in {name}: {linecache.getline(file, line).strip()}" for file, line, name in stack
    )
    return "\n".join(lines)


def cures_for(evidence: str, traced_modules: Collection[str]) -> list[PatchStatus]:
    """A patch counts if the evidence has its symptom, and the traced code has come through what it patches."""
    declared = ((entry, registry.patches[entry.name]) for entry in patches_off())
    return [entry for entry, patch in declared if patch.is_symptom(evidence) and _is_met(patch, traced_modules)]


def _is_met(patch: Patch, traced_modules: Collection[str]) -> bool:
    packages = {target.partition(".")[0] for target in patch.targets} - {"torch"}
    return packages <= {module.partition(".")[0] for module in traced_modules}


def switch_on(patches: Sequence[PatchStatus]) -> str:
    names = ", ".join(f"`{patch.name}`" for patch in patches)
    reasons = "; ".join(dict.fromkeys(patch.reason for patch in patches))
    return f"{CURE_OPENING}{'' if len(patches) == 1 else 'es'} {names}, now off ({reasons})."
