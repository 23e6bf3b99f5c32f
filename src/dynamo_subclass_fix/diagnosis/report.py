"""The report and its stored form. Every field here is a key in the JSON, so none may change or go."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dynamo_subclass_fix.diagnosis import text

FORMAT_VERSION = 1
#: What a break can do to the functions that it lies in, worst first.
EFFECTS = ("error", "eager", "split")


@dataclass(frozen=True)
class Located:
    file: str
    line: int
    function: str


@dataclass(frozen=True)
class Place(Located):
    source: str


@dataclass
class Break:
    file: str
    line: int
    function: str
    source: str
    #: Where the refused instruction is, if that is not in the user's code.
    library: Place | None
    #: The refused instruction's start and end in its line, which tell two breaks on one line apart.
    columns: list[int] | None
    count: int
    effect: str
    cause: str
    reason: str
    advice: str
    #: Dynamo's own words.
    message: str
    #: Where a patch asked for the break, the label of its cause. The first reports of version 1 lack this key.
    refusal: str | None = None
    #: The `place` of an earlier break, if this one may only be its consequence. The first reports lack this key too.
    follows: str | None = None

    @property
    def place(self) -> str:
        """The file and line of the refused instruction."""
        return f"{(self.library or self).file}:{(self.library or self).line}"

    def severity(self) -> tuple[bool, int, int]:
        return self.follows is None, -EFFECTS.index(self.effect), self.count


@dataclass(frozen=True)
class Fallback(Located):
    """A function that is not compiled from `line` on."""

    cause: str
    reason: str
    advice: str


@dataclass(frozen=True)
class Recompile(Located):
    guard: str
    reason: str
    advice: str


@dataclass(frozen=True)
class DdpSplit(Located):
    pieces: int
    extended_buckets: int
    bucket_cap_bytes: int


@dataclass(frozen=True)
class PatchUse:
    name: str
    state: str
    reason: str
    used: bool


_RECORDS = {
    "breaks": Break,
    "fallbacks": Fallback,
    "recompiles": Recompile,
    "ddp_splits": DdpSplit,
    "patches": PatchUse,
}


@dataclass(repr=False)
class Report:
    """What the compiler did. `print(report)` shows it for people, and `to_dict()` gives it for JSON."""

    graphs: int = 0
    breaks: list[Break] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    recompiles: list[Recompile] = field(default_factory=list)
    ddp_splits: list[DdpSplit] = field(default_factory=list)
    patches: list[PatchUse] = field(default_factory=list)
    torch_version: str | None = None
    #: How many processes the report sums up.
    processes: int = 1
    #: Frames that a comparison does not count, because the program itself had switched the patches off.
    frames_left_out: int = 0
    #: Why the compiler could not be watched. If it is set, the rest means nothing.
    error: str | None = None
    #: Set by `explain` if the program did not end well. The first reports of version 1 lack this key.
    program_failed: bool = False

    @property
    def one_graph(self) -> bool:
        """Whether exactly one graph was made, with no break, no eager fallback, no recompilation and no crash."""
        return self.graphs == 1 and not (
            self.breaks or self.fallbacks or self.recompiles or self.error or self.program_failed
        )

    @property
    def verdict(self) -> str:
        return text.verdict(self)

    def __repr__(self) -> str:
        return text.render(self)

    def to_dict(self) -> dict[str, Any]:
        summary = {"version": FORMAT_VERSION, "verdict": self.verdict, "one_graph": self.one_graph}
        return {**summary, **dataclasses.asdict(self)}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Report:
        """Read what `to_dict()` or `explain --json` wrote. Keys that a later release added are passed over."""
        if stored.get("version") != FORMAT_VERSION:
            raise ValueError(f"this reads reports of version {FORMAT_VERSION}, not {stored.get('version')!r}")
        try:
            records = {
                name: [_read(kind, {"refusal": None, "follows": None, **entry}) for entry in stored[name]]
                for name, kind in _RECORDS.items()
            }
            for found in records["breaks"]:
                found.library = found.library and _read(Place, found.library)
            return _read(cls, {"program_failed": False, **stored, **records})
        except KeyError as missing:
            raise ValueError(f"the report lacks the key {missing}") from None


def _read(kind: type, stored: Mapping[str, Any]) -> Any:
    return kind(**{entry.name: stored[entry.name] for entry in dataclasses.fields(kind)})
