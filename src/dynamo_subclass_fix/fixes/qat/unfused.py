"""`FakeQuantize` and its observers branch in Python on the values of buffers, so they run inside an operator."""

from __future__ import annotations

import torch
from torch.ao import quantization
from torch.ao.quantization import FakeQuantize, FixedQParamsFakeQuantize

from dynamo_subclass_fix.fixes.qat.operators import PARAMETERS, SWITCHES, Recipe
from dynamo_subclass_fix.torch_api.operators import host_operand

#: These keep all their state in buffers whose sizes are known. A subclass may not.
_OBSERVERS = (
    quantization.FixedQParamsObserver,
    quantization.HistogramObserver,
    quantization.MinMaxObserver,
    quantization.MovingAverageMinMaxObserver,
    quantization.MovingAveragePerChannelMinMaxObserver,
    quantization.PerChannelMinMaxObserver,
)
_MODULE_ATTRIBUTES = frozenset(vars(torch.nn.Module()))
_SETTINGS = (int, float, str, type(None), torch.dtype, torch.qscheme)


def obstacle_in(quantiser: FakeQuantize) -> str | None:
    """Why the operator cannot do the work of this quantiser, if it cannot."""
    observer, kind = quantiser.activation_post_process, type(quantiser)
    if type(observer) not in _OBSERVERS:
        return f"the observer {type(observer).__name__} cannot be traced"
    if observer._forward_hooks or observer._forward_pre_hooks or "forward" in vars(observer):
        return "its observer has hooks"
    if kind.calculate_qparams not in (FakeQuantize.calculate_qparams, FixedQParamsFakeQuantize.calculate_qparams):
        return f"{kind.__name__} overrides `calculate_qparams`"
    if quantiser.scale.requires_grad:
        return "its scale is learnt"
    return None


def recipe_of(quantiser: FakeQuantize) -> Recipe:
    observer = quantiser.activation_post_process
    is_fixed = type(quantiser).calculate_qparams is FixedQParamsFakeQuantize.calculate_qparams
    settings = {name: value for name, value in vars(observer).items() if name not in _MODULE_ATTRIBUTES}
    return Recipe(
        observer=None if is_fixed else type(observer),
        observer_buffers=() if is_fixed else tuple(observer._buffers),
        observer_settings=tuple(sorted(item for item in settings.items() if isinstance(item[1], _SETTINGS))),
        channel_axis=quantiser.ch_axis if quantiser.is_per_channel else None,
    )


def forward(quantiser: FakeQuantize, x: torch.Tensor, key: str, observer_buffers: tuple[str, ...]) -> torch.Tensor:
    """Traced in place of `FakeQuantize.forward`."""
    state = [getattr(quantiser, name) for name in (*SWITCHES, *PARAMETERS)]
    state += [getattr(quantiser.activation_post_process, name) for name in observer_buffers]
    host = host_operand()[0] if x.is_cuda else None  # Only a scalar may be on another device.
    outputs = torch.ops.dynamo_subclass_fix.fake_quantize(x, state, key, host)
    if observer_buffers:
        for index in range(len(SWITCHES), len(state)):
            state[index].copy_(outputs[index])
    return outputs[0]
