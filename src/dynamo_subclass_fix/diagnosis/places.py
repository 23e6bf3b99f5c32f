"""Whose code a file is."""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import PurePath

from dynamo_subclass_fix.diagnosis.compile_events import Frame

OWN_PACKAGE = __name__.partition(".")[0]
STANDARD_LIBRARY = "the standard library"
_INSTALLED = ("site-packages", "dist-packages")
_GENERATED = ("<frozen ", "<eval_with_key>", "<string>", "<unknown>")


def _lies_in(file: str, folder: str) -> bool:
    return os.path.realpath(file).startswith(os.path.join(os.path.realpath(folder), ""))


def installed_path(file: str) -> str | None:
    """A library file's path from its package's folder on."""
    parts = PurePath(file).parts
    starts = [index + 1 for index, part in enumerate(parts[:-1]) if part in _INSTALLED]
    return "/".join(parts[starts[-1] :]) if starts else None


@functools.lru_cache(maxsize=4096)
def library_of(file: str) -> str | None:
    """The library that a file belongs to; None for a user's script, notebook cell or editable install."""
    if (path := installed_path(file)) is not None:
        return path.partition("/")[0].removesuffix(".py")
    if file.startswith("<"):
        return STANDARD_LIBRARY if file.startswith(_GENERATED) else None
    for package in ("torch", OWN_PACKAGE):  # These are libraries even when run from a checkout.
        if any(_lies_in(file, folder) for folder in getattr(sys.modules.get(package), "__path__", ())):
            return package
    return STANDARD_LIBRARY if _lies_in(file, sysconfig.get_path("stdlib")) else None


def is_users(frame: Frame) -> bool:
    return library_of(frame.file) is None and os.path.dirname(frame.file) != sysconfig.get_path("scripts")


def innermost_users_frame(stack: Sequence[Frame]) -> Frame | None:
    """If all of a stack is installed code, the running program's package is the nearest thing to the user's own."""
    program = getattr(sys.modules.get("__main__"), "__file__", None) or "<string>"
    package = installed_path(program) and library_of(program)
    own = [frame for frame in stack if is_users(frame)]
    own = own or [frame for frame in stack if frame.file == program or (package and library_of(frame.file) == package)]
    return own[-1] if own else None


def short_path(file: str) -> str:
    if (path := installed_path(file)) is not None:
        return path
    try:
        return str(PurePath(file).relative_to(os.getcwd()))
    except (ValueError, OSError):
        return file
