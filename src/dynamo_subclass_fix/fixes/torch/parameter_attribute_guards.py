"""Check the guards on the attributes of a tensor that is held in a dict, such as a module's `_parameters`.

While a dict is unchanged, torch skips the guards on its immutable values. 2.5 and 2.6 count tensors as such, and so
skip the guards on their attributes too. 2.9 to 2.11 do so for a tensor in a tuple.
They judge by an example value, which here is swapped for a mutable one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo.guards import GuardManager, RootGuardManager

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.introspection import DYNAMO_MARKS


def install(seams: Seams) -> None:
    seams.wrap(GuardManager, "dict_getitem_manager", _manage_item)


def _manage_item(original: Callable[..., object], manager: GuardManager, *args: object, **kwargs: object) -> object:
    # The root manager holds a frame's locals, which are a new dict on each call and so are never skipped.
    if not isinstance(manager, RootGuardManager) and _may_have_attributes(kwargs.get("example_value")):
        kwargs["example_value"] = object()
    return original(manager, *args, **kwargs)


def _may_have_attributes(value: Any) -> bool:
    if issubclass(type(value), tuple):
        return any(map(_may_have_attributes, value))
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        return any(not name.startswith(DYNAMO_MARKS) for name in vars(value))
    return issubclass(type(value), torch.Tensor)
