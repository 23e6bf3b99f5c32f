"""DDP broadcasts weights and buffers by joining their values and copying the result back.

For a wrapper that is lossy at best, and impossible if it takes no writes. Its inner tensors can be sent exactly.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.protocol.wrapper import Wrapper
from dynamo_subclass_fix.torch_api.tensors import leaves_of


def install(seams: Seams) -> None:
    if torch.distributed.is_available():
        seams.wrap(torch.distributed, "_broadcast_coalesced", _broadcast)


@torch._dynamo.disable  # DDP also broadcasts buffers in each forward pass, which may be compiled.
def _broadcast(
    original: Callable[..., object], group: object, tensors: list[torch.Tensor], *args: object, **kwargs: object
) -> object:
    if any(isinstance(tensor, Wrapper) for tensor in tensors):
        tensors = [
            part for tensor in tensors for part in (leaves_of(tensor) if isinstance(tensor, Wrapper) else [tensor])
        ]
    return original(group, tensors, *args, **kwargs)
