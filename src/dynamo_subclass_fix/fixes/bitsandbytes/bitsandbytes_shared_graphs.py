"""Let fresh layers use a graph that was compiled for others like them, as when each block is compiled alone.

A graph is traced for layers that have had the changes of their first call, so the next block fails its guards. Instead
of compiling again, the same code is entered in Dynamo's cache a second time. That entry's guard makes the same changes
to the new layers, and keeps them only if the first entry's guards then pass, which proves that eager would make them.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any, NamedTuple

from bitsandbytes.nn import Linear8bitLt
from torch._dynamo import convert_frame
from torch._dynamo.guards import CheckFunctionManager
from torch.nn import Module

from dynamo_subclass_fix.fixes.bitsandbytes.first_call import Change, condition_of, replace_data, take_changes
from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.cache_entries import backend_in, guards_of, guards_of_versions, with_other_guard
from dynamo_subclass_fix.torch_api.sources import value_of

_OFFER = "dynamo_subclass_fix_offer"
_PARAMETERS = inspect.signature(convert_frame._compile)


class _Offer(NamedTuple):
    """Lies on the guards of a version whose tracing changed layers, for as long as that version is valid."""

    compiled: object
    backend: object
    changes: list[Change]


def install(seams: Seams) -> None:
    seams.wrap(convert_frame, "_compile", _share_or_compile, expects=("code", "globals", "locals"))
    seams.wrap(CheckFunctionManager, "invalidate", _withdraw, expects=("self",))


def _share_or_compile(original: Callable[..., object], code: CodeType, *args: object, **kwargs: object) -> object:
    given = _PARAMETERS.bind(code, *args, **kwargs).arguments
    backend = backend_in(given["compiler_fn"])
    for guards in guards_of_versions(code):
        offer = getattr(guards, _OFFER, None)
        if offer and offer.backend == backend and _pass_once_changed(guards, given["locals"]):
            check = functools.partial(_pass_once_changed, guards)
            shared = with_other_guard(offer.compiled, check, "fresh quantised layers fit a graph that exists")
            delattr(guards_of(shared), _OFFER)
            return shared
    try:
        compiled = original(code, *args, **kwargs)
    finally:
        changes = take_changes(given.get("frame_state"))
    if changes and hasattr(guards := guards_of(compiled), "root"):
        setattr(guards, _OFFER, _Offer(compiled, backend, changes))
    return compiled


def _withdraw(original: Callable[..., None], builder: object, *args: object, **kwargs: object) -> None:
    """The guards compare the address of an object that is gone, so they no longer prove anything."""
    if hasattr(guards := guards_of(builder), _OFFER):
        delattr(guards, _OFFER)
    original(builder, *args, **kwargs)


def _pass_once_changed(guards: Any, variables: Mapping[str, object]) -> bool:
    offer, is_changed = getattr(guards, _OFFER, None), False
    with contextlib.ExitStack() as undo:
        for change in offer.changes if offer else ():
            try:
                layer = value_of(change.source, variables, guards.global_scope["G"])
            except (AttributeError, LookupError, TypeError):
                return False  # This call's arguments have another structure.
            if type(layer) is change.kind and condition_of(layer) == change.condition:
                _plan_restoring(layer, undo)
                change.make(layer)
                is_changed = True
        if not (is_changed and guards.check(variables)):
            return False
        undo.pop_all()
    return True


def _plan_restoring(layer: Module, undo: contextlib.ExitStack) -> None:
    state = layer.state if isinstance(layer, Linear8bitLt) else getattr(layer.weight, "quant_state", None)
    for holder in (layer, layer.weight, state):
        if holder is not None:
            undo.callback(_restore_attributes, holder, dict(vars(holder)))
    for name in ("weight", "bias"):
        if (tensor := getattr(layer, name)) is not None:
            undo.callback(_restore_data, layer, name, tensor.data)


def _restore_attributes(holder: object, before: dict[str, object]) -> None:
    for name in vars(holder).keys() - before.keys():
        del vars(holder)[name]
    vars(holder).update(before)


def _restore_data(layer: Module, name: str, before: Any) -> None:
    now = getattr(layer, name)
    if (now.dtype, now.shape) != (before.dtype, before.shape):
        replace_data(layer, name, before)
