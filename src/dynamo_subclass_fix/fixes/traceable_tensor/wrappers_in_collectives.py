"""Torch's dispatcher does not look into a list of lists, so a backend would get a wrapper's empty storage from one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.protocol.wrapper import Wrapper, values_of
from dynamo_subclass_fix.torch_api.frames import never_a_root_frame
from dynamo_subclass_fix.torch_api.schemas import tensors_in
from dynamo_subclass_fix.torch_api.tensors import is_flattenable

#: For each method of a process group, which of its first two arguments is a list of lists. The first is written.
_NESTED = {"scatter": 1, "reduce_scatter": 1, "gather": 0, "allgather": 0, "allgather_coalesced": 0}


def install(seams: Seams) -> None:
    for name, place in _NESTED.items() if torch.distributed.is_available() else ():
        seams.wrap(torch.distributed.ProcessGroup, name, functools.partial(_with_memory, place))


@never_a_root_frame
def _with_memory(place: int, original: Callable[..., object], group: object, *args: Any, **kwargs: Any) -> object:
    hidden = list(filter(is_flattenable, tensors_in(args[place : place + 1])))
    # A wrapper in the other argument is asked by the dispatcher, and is shown these too.
    if not hidden or any(map(is_flattenable, tensors_in(args[1 - place]))):
        return original(group, *args, **kwargs)
    if place == 0 or not all(isinstance(each, Wrapper) for each in hidden):
        raise TypeError(
            f"dynamo_subclass_fix: this collective cannot {'read' if place else 'write to'} a "
            f"{type(hidden[0]).__name__} in a list, as it has no memory of its own. Pass plain tensors."
        )
    inputs = tree_map_only(Wrapper, lambda each: values_of(each).contiguous(), args[1])
    return original(group, args[0], inputs, *args[2:], **kwargs)
