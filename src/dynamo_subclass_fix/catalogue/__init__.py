"""Every patch, in the order in which they go on. Declarations only: nothing here imports what it patches."""

from dynamo_subclass_fix.catalogue import kernels, qlora, skipped_code, tracing, wrappers

PATCHES = (*tracing.PATCHES, *qlora.PATCHES, *kernels.PATCHES, *skipped_code.PATCHES, *wrappers.PATCHES)
