"""The patches for TRL."""

from dynamo_subclass_fix.patching.patch import Audience, LibraryCode, Patch
from dynamo_subclass_fix.patching.releases import TRACEABLE_TORCH

_KERNEL = "trl.kernels.chunked_logprob"
PATCHES = (
    Patch(
        name="trl-fused-head",
        cures="The fused head with which TRL's trainers score tokens is one operator in the graph.",
        symptom="ctx.set_materialize_grads(False)\nwith align_module_device(lm_head)\nout=tile",
        targets=("torch._dynamo", "trl.trainer.utils"),
        supported={"torch": TRACEABLE_TORCH, "trl": "<=1.20.0"},
        needed={"trl": ">=1.20"},
        relies_on=(LibraryCode(_KERNEL, "ChunkedLogProbFunction", "ef3b8dad8d4d"),),
        audience=Audience(_KERNEL, "ChunkedLogProbFunction", "graph breaks at the model's head"),
    ),
)
