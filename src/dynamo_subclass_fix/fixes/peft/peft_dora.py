"""Trace a DoRA layer without two writes that change no value, and that a checkpointed region may not make.

Each call clears a cache that is empty, and on a CPU replaces a 4-bit weight with an equal one.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from peft.tuners.lora import dora
from peft.utils import integrations

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.frames import is_dynamo_tracing


def install(seams: Seams) -> None:
    seams.require(integrations, "dequantize_bnb_weight", expects=("weight",))
    seams.wrap(dora, "dequantize_module_weight", _dequantise, expects=("module",))
    if hasattr(dora.DoraLinearLayer, "_cache_clear"):
        seams.wrap(dora.DoraLinearLayer, "_cache_clear", _clear_cache, expects=("self",))


def _dequantise(original: Callable[..., torch.Tensor], module: torch.nn.Module) -> torch.Tensor:
    # peft too knows the class by name, so as not to import bitsandbytes.
    if is_dynamo_tracing() and type(getattr(module, "weight", None)).__name__ == "Params4bit":
        return integrations.dequantize_bnb_weight(module.weight)
    return original(module)


def _clear_cache(original: Callable[..., None], layer: dora.DoraLinearLayer) -> None:
    if layer._dora_cache:
        original(layer)
