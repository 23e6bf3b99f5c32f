"""Check the guards on the attributes of a tensor that is held in a dict, such as a module's `_parameters`.

While a dict is unchanged, torch skips the guards on its immutable values. 2.5 and 2.6 count tensors as such, and so
skip the guards on their attributes too. 2.9 to 2.11 do so for a tensor in a tuple.
They judge by an example value, which here is swapped for a mutable one.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo.guards import GuardManager, RootGuardManager

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.patching.usage import record_use

#: The managers whose guards torch would skip. The patch makes a difference once one of them guards an attribute.
_restored: weakref.WeakSet[GuardManager] = weakref.WeakSet()


def install(seams: Seams) -> None:
    seams.wrap(GuardManager, "dict_getitem_manager", _manage_item)
    seams.wrap(GuardManager, "tuple_getitem_manager", _manage_member)
    for name in ("getattr_manager", "add_no_hasattr_guard"):
        seams.wrap(GuardManager, name, _guard_attribute)


def _manage_item(original: Callable[..., Any], manager: GuardManager, *args: Any, **kwargs: Any) -> Any:
    if not _may_have_attributes(kwargs.get("example_value")):
        return original(manager, *args, **kwargs)
    item = original(manager, *args, **{**kwargs, "example_value": object()})
    if not isinstance(manager, RootGuardManager):  # A frame's locals are a new dict on each call.
        _restored.add(item)
    return item


def _manage_member(original: Callable[..., Any], manager: GuardManager, *args: Any, **kwargs: Any) -> Any:
    member = original(manager, *args, **kwargs)
    if manager in _restored:
        _restored.add(member)
    return member


def _guard_attribute(original: Callable[..., Any], manager: GuardManager, *args: Any, **kwargs: Any) -> Any:
    if manager in _restored:
        record_use("parameter-attribute-guards")
    return original(manager, *args, **kwargs)


def _may_have_attributes(value: Any) -> bool:
    if issubclass(type(value), tuple):
        return any(map(_may_have_attributes, value))
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        return any(not name.startswith("_dynamo_") for name in vars(value))
    return issubclass(type(value), torch.Tensor)
