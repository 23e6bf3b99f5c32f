"""Where a report goes: a terminal that other ranks share, and a file of its own."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence

from dynamo_subclass_fix.cli.errors import UsageError
from dynamo_subclass_fix.diagnosis.text import Style


def terminal_style() -> Style:
    if not sys.stdout.isatty():
        return Style()
    colour = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return Style(max(60, min(shutil.get_terminal_size().columns, 120)), colour)


def show(report: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    with _turn_to_write():
        try:
            sys.stdout.write(f"\n{report}\n".encode(encoding, "backslashreplace").decode(encoding))
            sys.stdout.flush()
        except BrokenPipeError:
            discard_the_rest()


def discard_the_rest() -> None:
    """For when the reader has seen enough, as `head` does. Python would flush again as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextlib.contextmanager
def _turn_to_write() -> Iterator[None]:
    """Long writes to one pipe interleave, so ranks lock it. Where it cannot be locked, they write regardless."""
    with contextlib.ExitStack() as release:
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            fcntl.lockf(sys.stdout, fcntl.LOCK_EX)
            release.callback(fcntl.lockf, sys.stdout, fcntl.LOCK_UN)
        yield


def checked_report_path(name: str, rank: int | None, program: Sequence[str]) -> str:
    """Where this rank's report goes. Checking leaves a file that is already there as it is."""
    if not name or name.endswith(("/", os.sep)) or os.path.isdir(name):
        raise UsageError(f"cannot write the report to {name!r}: that is not a file's name")
    if name.endswith(".py") or (os.path.isfile(name) and any(_is_same_file(name, word) for word in program)):
        raise UsageError(f"will not write the report to {name}: it would replace the program's code or input")
    if os.path.exists(name) and not os.path.isfile(name):  # A pipe or a device, which opening could block or end.
        return name
    stem, extension = os.path.splitext(name)
    path = name if rank is None else f"{stem}.rank{rank}{extension}"
    existed = os.path.exists(path)
    try:
        open(path, "a", encoding="utf-8").close()
    except OSError as error:
        raise UsageError(f"cannot write the report to {path}: {error.strerror}") from None
    if not existed:
        os.remove(os.path.realpath(path))
    return path


def _is_same_file(name: str, other: str) -> bool:
    return os.path.exists(other) and os.path.samefile(name, other)


def store(report: Mapping[str, object], path: str) -> bool:
    try:
        with open(path, "w", encoding="utf-8") as file:
            file.write(json.dumps(report, indent=2) + "\n")
    except OSError as error:
        print(f"dynamo-subclass-fix: cannot write the report to {path}: {error.strerror}", file=sys.stderr)
        return False
    return True
