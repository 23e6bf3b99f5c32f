"""Trace an adapter on a bare parameter, such as the fused experts of a mixture.

For the length of each call peft parametrises the layer, which gives it another class. Traced, the layer stays as it is,
and Dynamo is given the adapted value wherever the call reads that parameter.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from peft.tuners.lora import layer as lora
from torch import Tensor
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.variables import UnspecializedNNModuleVariable, VariableTracker

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.compilation import Note
from dynamo_subclass_fix.torch_api.comptime import translator_of
from dynamo_subclass_fix.torch_api.frames import is_dynamo_tracing, never_a_root_frame
from dynamo_subclass_fix.torch_api.trackers import GETATTR_HOOK, Original, Translator, dict_items, unbroken, unpack

#: By the id of the layer and the name of its parameter.
_ADAPTED: Note[dict[tuple[int, str], VariableTracker]] = Note("adapted parameters", dict)


def install(seams: Seams) -> None:
    seams.wrap(lora.ParamWrapper, "forward", _forward, expects=("self", "x"))
    seams.wrap(UnspecializedNNModuleVariable, GETATTR_HOOK, _read, expects=("self", "tx", "name"))


@never_a_root_frame
def _forward(original: Callable[..., object], wrapper: lora.ParamWrapper, /, *args: object, **kwargs: object) -> object:
    if not is_dynamo_tracing() or wrapper.disable_adapters or wrapper.merged or "adapter_names" in kwargs:
        return original(wrapper, *args, **kwargs)
    adapters = [name for name in wrapper.active_adapters if name in wrapper.lora_A]
    if not adapters:
        return wrapper.base_layer(*args, **kwargs)
    adapted = _adapted_parameter(wrapper, adapters)
    return _call_adapted(wrapper.base_layer, args, kwargs, wrapper.get_base_layer(), wrapper.parameter_name, adapted)


def _adapted_parameter(wrapper: lora.ParamWrapper, adapters: list[str]) -> Tensor:
    """peft's own modules do the arithmetic, so that it rounds as in eager."""
    parameter = wrapper.get_param()
    if len(adapters) == 1 and wrapper.num_experts > 1 and parameter.dtype.itemsize > 1:
        return lora._LoraFactorsProxy(*wrapper.get_delta_factors(adapters[0])).forward(parameter)
    deltas = [wrapper.get_delta_weight(name) for name in adapters]
    return lora._LoraParameterProxy(sum(deltas[1:], deltas[0])).forward(parameter)


def _call_adapted(
    callee: torch.nn.Module, args: object, kwargs: object, layer: torch.nn.Module, name: str, adapted: Tensor
) -> object:
    result: object = None
    comptime(_trace_adapted)
    return result


def _trace_adapted(context: ComptimeContext) -> None:
    """A break within the call undoes all of it, and peft's own `forward` runs."""
    tx = translator_of(context)
    names: dict[str, Any] = tx.symbolic_locals
    values = _ADAPTED.of(tx.output)
    key = (id(names["layer"].realize().value), names["name"].as_python_constant())
    keywords = {name.as_python_constant(): value for name, value in dict_items(names["kwargs"].realize())}
    values[key] = names["adapted"]
    try:
        names["result"] = unbroken(names["callee"].call_function)(tx, unpack(tx, names["args"]), keywords)
    finally:
        del values[key]


def _read(original: Original, layer: UnspecializedNNModuleVariable, tx: Translator, name: str) -> VariableTracker:
    adapted = (_ADAPTED.peek(tx.output) or {}).get((id(layer.value), name))
    return original(layer, tx, name) if adapted is None else adapted
