"""The patches for the `kernels` package."""

from dynamo_subclass_fix.patching.patch import Patch
from dynamo_subclass_fix.patching.releases import UP_TO_NEWEST_TORCH

PATCHES = (
    Patch(
        name="hub-kernels-checkpointing",
        cures="A layer that takes functions from the `kernels` package is traced inside a checkpointed region.",
        symptom="HOP: Unsafe side effect ... CompileableContextVar\nMutating a variable ... _ACTIVE_KERNEL_FUNCS",
        targets=("torch._dynamo", "kernels._internals.layer.layer"),
        supported={"torch": f">=2.8,{UP_TO_NEWEST_TORCH}", "kernels": "<0.20"},
        waits_for=("kernels",),
    ),
)
