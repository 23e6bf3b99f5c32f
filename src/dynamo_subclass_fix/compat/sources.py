"""Sources that lead through an `nn.Module` which Dynamo has specialised on."""

from __future__ import annotations

from torch._dynamo import source as sources
from torch._dynamo.source import Source

from dynamo_subclass_fix.compat.module_slices import without_module_slices
from dynamo_subclass_fix.compat.release import RELEASE


def unspecialised(source: Source) -> Source:
    """The same place, such that what is found there is an input of the graph and not baked into it."""
    kind = source.guard_source() if callable(source.guard_source) else source.guard_source
    if RELEASE < (2, 5):
        source = without_module_slices(source)
        return sources.NotNNModuleSource(source) if kind.is_nn_module() and not kind.is_fsdp_module() else source
    if kind.is_specialized_nn_module() and not kind.is_fsdp_module():
        return sources.UnspecializedNNModuleSource(source)
    return source
