"""The patches for the `kernels` package."""

from dynamo_subclass_fix.patching.patch import Audience, LibraryCode, Patch
from dynamo_subclass_fix.patching.releases import TRACEABLE_TORCH

_LAYER = "kernels._internals.layer.layer"
PATCHES = (
    Patch(
        name="hub-kernels-checkpointing",
        cures="A layer that takes functions from the `kernels` package is traced inside a checkpointed region.",
        symptom="HOP: Unsafe side effect ... CompileableContextVar\nMutating a variable ... _ACTIVE_KERNEL_FUNCS",
        targets=("torch._dynamo", _LAYER),
        supported={"torch": TRACEABLE_TORCH, "kernels": "<=0.19.3"},
        relies_on=(LibraryCode(_LAYER, "CompileableContextVar", "f1af223f0c00"),),
        audience=Audience(_LAYER, "CompileableContextVar", "a graph break in each checkpointed block"),
        waits_for=("kernels",),
    ),
)
