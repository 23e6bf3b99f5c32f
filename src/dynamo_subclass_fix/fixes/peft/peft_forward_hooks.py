"""Skip the generator that peft enters around every forward pass, when it has nothing to do.

It installs hooks for batches that mix adapters. Dynamo cannot enter a `@contextmanager`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from peft.peft_model import PeftModel
from peft.tuners.lora import LoraModel

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.comptime import Asked, ask

_METHOD = "_enable_peft_forward_hooks"
_ARGUMENTS_THAT_NEED_HOOKS = ("adapter_names", "alora_offsets")


def install(seams: Seams) -> None:
    seams.require(LoraModel, _METHOD, expects=("self",))
    seams.wrap(PeftModel, _METHOD, _forward_hooks, expects=("self",))


def _forward_hooks(original: Callable[..., object], model: PeftModel, /, *args: object, **kwargs: object) -> object:
    has_arguments = any([kwargs.get(name) is not None for name in _ARGUMENTS_THAT_NEED_HOOKS])  # noqa: C419 - traceable
    if has_arguments or ask(_has_hooks_of_its_own, model.base_model):
        return original(model, *args, **kwargs)
    return contextlib.nullcontext()


def _has_hooks_of_its_own(tuner: Asked) -> bool:
    """X-LoRA, for one, installs hooks on every call. The class does not tell: wrappers pass the look-up on."""
    method = getattr(tuner.value(), _METHOD, None)
    return method is not None and getattr(method, "__func__", None) is not getattr(LoraModel, _METHOD)
