"""Export a model with subclass weights to a program over plain tensors, which loads without this package."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.variables import GradModeVariable
from torch.export import _trace
from torch.nn.modules.module import _global_buffer_registration_hooks

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.trackers import Translator
from dynamo_subclass_fix.tracing.state import IS_FOR_EXPORT, SWITCHES_GRAD_MODE

#: One of torch's two functions calls the other.
_IS_UNDER_WAY = contextvars.ContextVar("an export is under way", default=False)


def install(seams: Seams) -> None:
    for name in ("_export", "_export_for_training"):
        seams.wrap(_trace, name, _export, ("mod", "args", "kwargs"))
    seams.wrap(GradModeVariable, "enter", _note_grad_mode, expects=("self", "tx"))


def _note_grad_mode(original: Callable[..., object], mode: object, tx: Translator) -> object:
    if IS_FOR_EXPORT.get():
        SWITCHES_GRAD_MODE.set(tx.output, True)
    return original(mode, tx)


def _export(original: Callable[..., Any], mod: Any, args: Any, kwargs: Any = None, *rest: Any, **options: Any) -> Any:
    if _IS_UNDER_WAY.get() or isinstance(mod, torch.jit.ScriptModule) or not isinstance(mod, torch.nn.Module):
        return original(mod, args, kwargs, *rest, **options)
    from dynamo_subclass_fix.exporting.routes import export_model  # Most programs import export and never use it.

    def export(model: torch.nn.Module, **changed: object) -> Any:
        hooks = set(_global_buffer_registration_hooks)
        try:
            return original(model, args, kwargs, *rest, **{**options, **changed})
        finally:  # In some releases an export that fails leaves a hook behind, on every module of the process.
            for key in _global_buffer_registration_hooks.keys() - hooks:
                if _global_buffer_registration_hooks[key].__module__.startswith("torch."):
                    del _global_buffer_registration_hooks[key]

    token = _IS_UNDER_WAY.set(True)
    try:
        return export_model(export, mod, args, kwargs)
    finally:
        _IS_UNDER_WAY.reset(token)
