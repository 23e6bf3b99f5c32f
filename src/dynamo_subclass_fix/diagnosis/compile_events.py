"""What became of each frame that Dynamo met, in the same terms on every release. Importing this needs no torch."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from dynamo_subclass_fix.torch_api.causes import Refusal


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class GraphBreak(NamedTuple):
    """Something that Dynamo would not trace."""

    message: str
    #: From the frame being compiled to the one that holds the refused instruction.
    stack: tuple[Frame, ...]
    #: Where that instruction starts and ends in its line. Python records this from 3.11 on.
    columns: tuple[int, int] | None = None
    #: Set where a patch of ours asked for the break.
    refusal: Refusal | None = None


class Fate(enum.Enum):
    COMPILED = enum.auto()
    #: It has no tensor operation.
    EMPTY = enum.auto()
    #: Compiled up to a break, and resumed after it.
    SPLIT = enum.auto()
    #: Compiled up to a break; the rest runs eagerly.
    CUT_SHORT = enum.auto()
    #: A break sent all of it to eager.
    ABANDONED = enum.auto()
    #: A break raised, as under `fullgraph=True`.
    RAISED = enum.auto()
    OVER_LIMIT = enum.auto()
    CRASHED = enum.auto()
    CRASH_SUPPRESSED = enum.auto()
    SKIPPED = enum.auto()
    GENERATOR = enum.auto()
    UNDER_DISPATCH_MODE = enum.auto()
    DISABLED = enum.auto()


class Enclosure(enum.Enum):
    """What surrounds a break and keeps Dynamo from resuming after it."""

    LOOP = enum.auto()
    BLOCK = enum.auto()


class Buckets(NamedTuple):
    """How DDP's optimiser divided one graph."""

    pieces: int
    extended: int
    cap_bytes: int


@dataclass
class Outcome:
    frame: Frame
    #: The running frames that called it, outermost first.
    callers: tuple[Frame, ...] = ()
    fate: Fate = Fate.COMPILED
    graphs: int = 0
    graph_break: GraphBreak | None = None
    enclosure: Enclosure | None = None
    #: The error, the reason for a skip, or the name of the limit that was hit.
    detail: str = ""
    #: The traced code's frames at that error.
    error_stack: tuple[Frame, ...] = ()
    #: Why a patch lets it run eagerly after the compiler has failed on a subclass.
    rescue: str = ""
    #: Set if this was a recompilation.
    failed_guard: str | None = None
    buckets: Buckets | None = None
    #: The modules whose code was traced.
    modules: set[str] = field(default_factory=set)


def why_unwatchable() -> str | None:
    # A watched program loads this module before its first line, and `packaging` is slow to import.
    from dynamo_subclass_fix.patching.versions import installed_version, major_and_minor

    version = installed_version("torch")
    if version is None:
        return "torch is not installed"
    if major_and_minor(version) < (2, 4):
        return f"watching the compiler needs torch 2.4 or later; this is {version}"
    return None
