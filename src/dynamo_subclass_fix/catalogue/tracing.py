"""Patches that trace tensor subclasses."""

from dynamo_subclass_fix.patching.patch import Patch

PATCHES: tuple[Patch, ...] = ()
