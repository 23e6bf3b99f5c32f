"""Every patch. The `__init__` of each folder here declares its patches, and imports nothing that they patch."""

from dynamo_subclass_fix.fixes import (
    accelerate,
    bitsandbytes,
    kernels,
    peft,
    qat,
    torch,
    traceable_tensor,
    transformers,
    trl,
)

#: Where several patches wrap one function, the wrapper of the patch that comes later here is called first.
PATCHES = tuple(
    patch._replace(module=f"{library.__name__}.{patch.stem}")
    for library in (torch, qat, bitsandbytes, transformers, peft, accelerate, kernels, trl, traceable_tensor)
    for patch in library.PATCHES
)
