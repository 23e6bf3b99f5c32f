"""`set_model_state_dict(broadcast_from_rank0=True)` sends wrappers whole, one at a time.

The other ranks would wait for a dense tensor of the wrapper's size, while rank 0 sends its fields.
"""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict
from torch.distributed.tensor import DTensor, distribute_tensor

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.protocol.wrapper import Wrapper

#: Torch passes an entry that is no tensor on to all ranks, so a model without wrappers needs no further collective.
_KEYS = "dynamo_subclass_fix: wrappers"


def install(seams: Seams) -> None:
    seams.wrap(state_dict, "_broadcast_state_dict", _broadcast, ("full_state_dict", "local_state_dict", "device", "pg"))


def _broadcast(
    original: Callable[..., None], full: dict[str, Any], local: dict[str, Any], device: Any, pg: Any = None, **rest: Any
) -> None:
    keys, targets = [key for key, value in full.items() if isinstance(value, Wrapper)], dict(local)
    local[_KEYS] = []
    try:
        original({**full, **dict.fromkeys(keys), _KEYS: keys} if keys else full, local, device, pg, **rest)
    finally:
        keys = local.pop(_KEYS, [])
    for key in keys:
        weight = _from_rank_0(full.get(key), pg).to(device)
        if isinstance(target := targets.get(key), DTensor):
            weight = distribute_tensor(weight, target.device_mesh, target.placements)
        if key in targets:
            local[key] = weight.cpu() if rest.get("cpu_offload") else weight


def _from_rank_0(weight: Any, group: Any) -> Any:
    file = io.BytesIO()
    if dist.get_rank() == 0:
        torch.save(weight.detach(), file)
    message = [file.getvalue()]
    dist.broadcast_object_list(message, src=0, group=group)
    # Torch's own broadcast of objects has trusted that rank with a pickle already.
    return torch.load(io.BytesIO(message[0]), map_location="cpu", weights_only=False)
