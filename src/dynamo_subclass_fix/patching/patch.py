"""The declaration of a patch, and the states that it can be in."""

from __future__ import annotations

import enum
import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from dynamo_subclass_fix.patching.releases import TRACEABLE_TORCH


class LibraryCode(NamedTuple):
    """A function or a class of a library, as it is in the newest release that we have tested."""

    module: str
    name: str
    #: `python tasks.py newest` prints this for code that has changed.
    fingerprint: str

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]


class Audience(NamedTuple):
    """Who is warned when a library's patch is off: only a program that compiles a method of this class."""

    module: str
    name: str
    #: What that program meets, to follow "expect".
    meets: str


class Patch(NamedTuple):
    """Plain data, so that listing the patches imports nothing that they patch."""

    name: str
    cures: str
    #: The messages, or the misbehaviour, that a user meets without the patch; one to a line.
    symptom: str
    #: The patch goes on once all of these modules are imported.
    targets: tuple[str, ...] = ("torch._dynamo",)
    #: Package to specifier: where the patch is known to work. Elsewhere it is skipped with a warning.
    supported: Mapping[str, str] = MappingProxyType({"torch": TRACEABLE_TORCH})
    #: Package to specifier: where the fault exists. Elsewhere the patch is quietly not needed.
    needed: Mapping[str, str] = MappingProxyType({})
    #: What the patch assumes of a library. Where this code is unchanged, it goes on past that library's ceiling.
    relies_on: tuple[LibraryCode, ...] = ()
    #: None if every program that imports the targets is warned.
    audience: Audience | None = None
    #: Earlier patches without which this one stays off.
    requires: tuple[str, ...] = ()
    #: Modules that the patch's module imports and that may themselves import a target. It waits for them to finish.
    waits_for: tuple[str, ...] = ()
    #: The address of the upstream issue or pull request.
    upstream: str | None = None
    #: Has `install(seams)`, and is imported only when the patch goes on. The list of patches derives it from the name.
    module: str = ""

    @property
    def stem(self) -> str:
        """The name as it is spelt for the patch's module, reproducer and test."""
        return self.name.replace("-", "_")

    def is_symptom(self, text: str) -> bool:
        """Whether a line of the symptom occurs in the text. In a line, `...` stands for anything."""
        patterns = (".*".join(map(re.escape, re.split(r" ?\.\.\. ?", line))) for line in self.symptom.splitlines())
        return any(re.search(pattern, text, re.DOTALL) for pattern in patterns)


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
    requires: tuple[str, ...]

    @property
    def details(self) -> str:
        """The reason, and each required patch that it does not name."""
        return "; ".join([self.reason, *(f"requires {name}" for name in self.requires if name not in self.reason)])

    def __str__(self) -> str:
        return f"{self.name}: {self.state} ({self.details})"


class Obstacle(NamedTuple):
    """Why a patch is not on."""

    state: State
    reason: str
    #: Set where the user should be warned. Obstacles with one topic share one warning.
    topic: str | None = None
