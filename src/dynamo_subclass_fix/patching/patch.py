"""The declaration of a patch, and the states that it can be in."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple


class Patch(NamedTuple):
    """Plain data, so that listing the patches imports nothing that they patch."""

    name: str
    cures: str
    #: The messages, or the misbehaviour, that a user meets without the patch; one to a line.
    symptom: str
    #: The patch goes on once all of these modules are imported.
    targets: tuple[str, ...]
    #: A module with `install(seams: Seams) -> None`, imported only when the patch goes on.
    implementation: str
    #: Package to specifier: where the patch is known to work. Elsewhere it is skipped with a warning.
    supported: Mapping[str, str]
    #: Package to specifier: where the fault exists. Elsewhere the patch is quietly not needed.
    needed: Mapping[str, str] = MappingProxyType({})
    #: Patches, earlier in the catalogue, without which this one stays off.
    requires: tuple[str, ...] = ()
    #: Modules that the implementation imports and that may themselves import a target. It waits for them to finish.
    waits_for: tuple[str, ...] = ()
    upstream: str | None = None


class State(str, enum.Enum):
    APPLIED = "applied"
    WAITING = "waiting"
    NOT_NEEDED = "not needed"
    SKIPPED = "skipped"
    FAILED = "failed"

    def __str__(self) -> str:
        return self.value

    def __repr__(self) -> str:
        return repr(self.value)


class PatchStatus(NamedTuple):
    name: str
    state: State
    reason: str
    cures: str

    def __str__(self) -> str:
        return f"{self.name}: {self.state} ({self.reason})"
