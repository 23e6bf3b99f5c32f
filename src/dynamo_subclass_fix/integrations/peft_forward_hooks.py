"""Skip the generator that peft enters around every forward pass, when it has nothing to do.

It installs hooks for batches that mix adapters. Dynamo cannot enter a `@contextmanager`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from peft.peft_model import PeftModel
from peft.tuners.lora import LoraModel

from dynamo_subclass_fix.patching.seams import Seams

_METHOD = "_enable_peft_forward_hooks"
_ARGUMENTS_THAT_NEED_HOOKS = ("adapter_names", "alora_offsets")


def install(seams: Seams) -> None:
    seams.require(LoraModel, _METHOD, expects=("self",))
    seams.wrap(PeftModel, _METHOD, _forward_hooks, expects=("self",))


def _forward_hooks(original: Callable[..., Any], model: PeftModel, /, *args: Any, **kwargs: Any) -> Any:
    if _needs_hooks(type(model.base_model), kwargs):
        return original(model, *args, **kwargs)
    return contextlib.nullcontext()


def _needs_hooks(tuner: Any, kwargs: dict[str, Any]) -> bool:
    if not hasattr(tuner, _METHOD):
        return False
    if tuner._enable_peft_forward_hooks is not LoraModel._enable_peft_forward_hooks:
        return True  # X-LoRA, for one, installs hooks on every call.
    return any([kwargs.get(name) is not None for name in _ARGUMENTS_THAT_NEED_HOOKS])  # noqa: C419 - traceable
