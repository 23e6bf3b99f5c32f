"""The environment variables."""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import NamedTuple

MODE_VARIABLE = "DYNAMO_SUBCLASS_FIX"
SKIP_VARIABLE = "DYNAMO_SUBCLASS_FIX_SKIP"
_MODES = ("on", "off", "force")


class Settings(NamedTuple):
    mode: str = "on"
    skipped: frozenset[str] = frozenset()
    mistakes: tuple[str, ...] = ()


def read_settings(patch_names: Collection[str]) -> Settings:
    mistakes = []
    mode = os.environ.get(MODE_VARIABLE, "").strip().lower() or "on"
    if mode not in _MODES:
        mistakes.append(f"{MODE_VARIABLE}={mode!r} is ignored: the valid values are {', '.join(_MODES)}")
        mode = "on"
    skipped = {name.strip() for name in os.environ.get(SKIP_VARIABLE, "").split(",")} - {""}
    if unknown := skipped.difference(patch_names):
        mistakes.append(f"{SKIP_VARIABLE}: {no_such_patches(unknown, patch_names)}")
    return Settings(mode, frozenset(skipped - unknown), tuple(mistakes))


def no_such_patches(unknown: Collection[str], patch_names: Collection[str]) -> str:
    return f"no patch is named {', '.join(sorted(map(repr, unknown)))}; the valid names are {', '.join(patch_names)}"
