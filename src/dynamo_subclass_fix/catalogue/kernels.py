"""Patches for code that uses raw pointers."""

from dynamo_subclass_fix.patching.patch import Patch

PATCHES: tuple[Patch, ...] = ()
