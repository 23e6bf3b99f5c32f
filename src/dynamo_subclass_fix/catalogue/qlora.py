"""Patches for the libraries of the QLoRA stack."""

from dynamo_subclass_fix.patching.patch import Patch

PATCHES: tuple[Patch, ...] = ()
