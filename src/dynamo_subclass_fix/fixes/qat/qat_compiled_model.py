"""Let `prepare_qat_fx` and `prepare_fx` take a compiled model. FX cannot trace through `torch.compile`."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.ao.quantization import quantize_fx

from dynamo_subclass_fix.patching.seams import Seams


def install(seams: Seams) -> None:
    seams.wrap(quantize_fx, "_prepare_fx", prepare, expects=("model", "qconfig_mapping"))


def prepare(original: Callable[..., object], model: object, *args: object, **kwargs: object) -> object:
    frames = sys.modules.get("torch._dynamo.eval_frame")
    if frames is None or not isinstance(model, nn.Module):
        return original(model, *args, **kwargs)
    return original(_uncompiled(model, frames.OptimizedModule, {}), *args, **kwargs)


def _uncompiled(module: Any, wrapper: type, done: dict[int, Any]) -> Any:
    """The module without compiled parts. It shares its tensors with the given one, which stays compiled."""
    while isinstance(module, wrapper):
        module = module._orig_mod  # type: ignore[attr-defined]
    if module is None or id(module) in done:
        return done.get(id(module))
    done[id(module)] = module
    children = {name: _uncompiled(child, wrapper, done) for name, child in module._modules.items()}
    is_compiled_in_place = vars(module).get("_compiled_call_impl") is not None
    if is_compiled_in_place or any(child is not module._modules[name] for name, child in children.items()):
        plain = done[id(module)] = copy.copy(module)
        vars(plain).pop("_compiled_call_impl", None)
        plain._modules = type(module._modules)(children)
    return done[id(module)]
