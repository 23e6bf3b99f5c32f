"""Patches for code that Dynamo skips: quantisation-aware training and output."""

from dynamo_subclass_fix.patching.patch import Patch

PATCHES: tuple[Patch, ...] = ()
