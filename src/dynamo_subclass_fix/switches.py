"""The public switches, over the one registry of this process."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from dynamo_subclass_fix.fixes import PATCHES
from dynamo_subclass_fix.patching.patch import PatchStatus
from dynamo_subclass_fix.patching.registry import Registry


def _forget_compiled_code() -> None:
    reset = getattr(sys.modules.get("torch._dynamo"), "reset", None)
    if reset is not None:
        reset()


registry = Registry(PATCHES, on_switch=_forget_compiled_code)


def apply(*names: str) -> None:
    """Switch on the named patches, or all. What the environment variables switch off stays off."""
    registry.switch(registry.switched_on | registry.select(names))


def revert(*names: str) -> None:
    """Switch off the named patches, or all, and put back what they replaced."""
    registry.switch(registry.switched_on - registry.select(names))


@contextlib.contextmanager
def disabled(*names: str) -> Iterator[None]:
    """Run a block without the named patches, or without any. It affects every thread."""
    suspended = registry.switched_on & registry.select(names)
    revert(*names)
    try:
        yield
    finally:
        registry.switch(registry.switched_on | suspended)


def status() -> list[PatchStatus]:
    """Each patch's `name`, its `state`, the `reason` for that state, and what it `cures`."""
    return registry.status()
