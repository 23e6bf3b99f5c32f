"""Every patch, in the order in which they go on. Declarations only: nothing here imports what it patches."""

from dynamo_subclass_fix.catalogue import int8_and_legacy, qlora, skipped_code, torch_faults, tracing, wrappers

PATCHES = tuple(
    patch for part in (tracing, qlora, torch_faults, int8_and_legacy, skipped_code, wrappers) for patch in part.PATCHES
)
