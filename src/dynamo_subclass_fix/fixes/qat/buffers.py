"""Per-channel buffers, which eager resizes on first use. A graph cannot, so they are sized while it is traced."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch._dynamo
from torch.ao.quantization import FakeQuantize, PerChannelMinMaxObserver
from torch.utils._python_dispatch import _disable_current_modes


def unsized_buffers(quantiser: FakeQuantize) -> list[torch.Tensor]:
    observer = quantiser.activation_post_process
    if not isinstance(observer, PerChannelMinMaxObserver) or observer.min_val.numel():
        return []
    return [observer.min_val, observer.max_val, quantiser.scale, quantiser.zero_point]


def size_buffers(quantiser: FakeQuantize, input_shape: Sequence[int]) -> None:
    """Leave the buffers as the fused kernel does before it has observed anything."""
    for buffer, value in zip(unsized_buffers(quantiser), (float("inf"), float("-inf"), 1, 0)):
        channels = int(input_shape[quantiser.ch_axis])
        with _disable_current_modes(), torch.no_grad():
            buffer.resize_(channels).fill_(value)


def is_not_observing(quantiser: FakeQuantize) -> bool:
    with _disable_current_modes():
        return not quantiser.observer_enabled[0].item()


def _is_real(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and not tensor.is_meta and not torch._is_functional_tensor(tensor)


def is_only_sized(observer: PerChannelMinMaxObserver) -> bool:
    minimum = observer.min_val
    return _is_real(minimum) and minimum.dim() == 1 and minimum.numel() > 0 and bool(minimum.isposinf().all())


def observe(observer: PerChannelMinMaxObserver, *args: object, **kwargs: object) -> object:
    """`__call__` of the per-channel moving average, which takes only empty buffers for new ones.

    Sized ones can reach it in eager, as when compilation fails. It would average with their infinities.
    """
    _empty_if_only_sized(observer)
    return torch.nn.Module.__call__(observer, *args, **kwargs)


@torch._dynamo.disable
def _empty_if_only_sized(observer: PerChannelMinMaxObserver) -> None:
    if is_only_sized(observer):
        observer.min_val.resize_(0)
        observer.max_val.resize_(0)
