"""The patches for peft."""

from dynamo_subclass_fix.patching.patch import Patch
from dynamo_subclass_fix.patching.releases import BITSANDBYTES_RELEASES, TRACEABLE_TORCH

PATCHES = (
    Patch(
        name="peft-forward-hooks",
        cures="A peft model's forward pass is traced through the context manager that it always enters.",
        symptom="inline in skipfiles: PeftModel._enable_peft_forward_hooks | helper .../contextlib.py",
        targets=("torch._dynamo", "peft"),
        supported={"torch": TRACEABLE_TORCH, "peft": "<0.23"},
        needed={"torch": "<2.7", "peft": ">=0.10"},
        upstream="https://github.com/pytorch/pytorch/issues/130559",
    ),
    Patch(
        name="peft-dora",
        cures="A DoRA layer on a 4-bit weight is traced, inside a checkpointed region too.",
        symptom="HOP: Unsafe side effect ... _dora_cache\nMutating a variable not in the current scope ... dora.py",
        targets=("torch._dynamo", "peft"),
        supported={**BITSANDBYTES_RELEASES, "peft": "<0.23"},
        needed={"peft": ">=0.18"},
    ),
)
