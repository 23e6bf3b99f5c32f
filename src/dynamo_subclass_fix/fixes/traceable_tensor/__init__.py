"""The patches for `TraceableTensor`, which also works without them."""

from dynamo_subclass_fix.patching.patch import Patch

_NO_STORAGE = "safetensors saves a ... only with the patch\nAttempted to access the data pointer"
PATCHES = (
    Patch(
        name="ddp-inner-tensors",
        cures="DistributedDataParallel sends rank 0's inner tensors of a TraceableTensor, so all ranks start alike.",
        symptom="has no rule for aten.copy_.default, which writes in place",
        targets=("torch.distributed", "dynamo_subclass_fix.protocol"),
        needed={"torch": ">=2.4"},
        upstream="https://github.com/pytorch/ao/issues/1665",
    ),
    Patch(
        name="wrappers-in-collectives",
        cures="A collective that takes a list of wrappers gets their values or raises, where torch ends the process.",
        symptom="a backend was given a tensor without memory",
        targets=("torch.distributed", "dynamo_subclass_fix.protocol"),
        needed={"torch": ">=2.4"},
    ),
    Patch(
        name="checkpoint-chunks",
        cures="A TraceableTensor is loaded right from a distributed checkpoint whose chunks have scales of their own.",
        symptom="a later chunk has overwritten the scale of an earlier one",
        targets=("torch.distributed.checkpoint", "dynamo_subclass_fix.protocol"),
        needed={"torch": ">=2.6"},
    ),
    Patch(
        name="state-dict-broadcast",
        cures="`set_model_state_dict` sends a TraceableTensor from rank 0 to the others.",
        symptom="the other ranks wait for a dense tensor",
        targets=("torch.distributed.checkpoint.state_dict", "dynamo_subclass_fix.protocol"),
        needed={"torch": ">=2.6"},
    ),
    Patch(
        name="safetensors-files",
        cures="`safetensors.torch` saves a TraceableTensor, and loads it again whole, with no pickle.",
        symptom=_NO_STORAGE,
        targets=("safetensors.torch",),
        needed={"torch": ">=2.4"},
    ),
    Patch(
        name="transformers-pretrained",
        cures="`save_pretrained` and `from_pretrained` keep a model's TraceableTensor weights.",
        symptom=_NO_STORAGE,
        targets=("transformers.modeling_utils",),
        needed={"torch": ">=2.4"},
        requires=("safetensors-files",),
    ),
    Patch(
        name="convert-after-compile",
        cures="A module that holds a TraceableTensor can be moved or converted, whoever has a weak reference to it.",
        symptom="_apply(): Couldn't swap Linear.weight\nCannot swap t1 because it has weakref associated with it",
        targets=("torch.utils", "dynamo_subclass_fix.protocol"),
        needed={"torch": ">=2.4,<2.11"},
        upstream="https://github.com/pytorch/pytorch/issues/141548",
    ),
    Patch(
        name="wrapper-as-data",
        cures="`plain.data = wrapper` raises, where torch leaves a tensor without memory that ends the process.",
        symptom="the assignment was accepted",
        targets=("torch", "dynamo_subclass_fix.protocol"),
        needed={"torch": ">=2.4"},
    ),
)
