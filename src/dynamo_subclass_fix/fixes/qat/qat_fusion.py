"""Fake quantisation on a CPU as arithmetic that Inductor can fuse with its neighbours.

An observer sees only the extremes of its input. So eager's own kernel is run on those, which gives eager's statistics,
scale and zero point, and only the rounding of the whole input is written out here.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._inductor import decomposition
from torch._inductor.graph import GraphLowering
from torch.ao.quantization import HistogramObserver
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import _disable_current_modes

from dynamo_subclass_fix.fixes.qat.operators import recipe_named
from dynamo_subclass_fix.patching.seams import Seams

aten = torch.ops.aten


def install(seams: Seams) -> None:
    # Its caller, `select_decomp_table`, must stay as it is: caches pickle that function.
    seams.wrap(decomposition, "fast_random_decomps", _add_decompositions)
    seams.wrap(GraphLowering, "decide_layout_opt", _prefers_channels_last, expects=("gm",))


def _prefers_channels_last(original: Callable[..., bool], gm: GraphModule, **options: object) -> bool:
    """Weights that are rounded at each step would be transposed at each step too, which only larger images repay."""
    nodes = gm.graph.nodes
    if any(node.target is torch.ops.dynamo_subclass_fix.as_mask.default for node in nodes):
        operands = (node.args[:2] for node in nodes if node.target is aten.convolution.default)
        sizes = [[each.meta["val"].numel() for each in pair] for pair in operands]
        if statically_known_true(sum(weight - image for image, weight in sizes) > 0):
            return False
    return original(gm, **options)


def _add_decompositions(original: Callable[[], dict[Any, Any]]) -> dict[Any, Any]:
    fused = aten._fused_moving_avg_obs_fq_helper_functional.default
    return {**original(), fused: _fused, torch.ops.dynamo_subclass_fix.fake_quantize.default: _unfused}


def _fused(
    x: Tensor,
    observing: Tensor,
    quantising: Tensor,
    minimum: Tensor,
    maximum: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    averaging: float,
    low: int,
    high: int,
    channel_axis: int,
    is_per_channel: bool = False,
    is_symmetric: bool = False,
) -> Any:
    axis = channel_axis if is_per_channel else None
    if not _can_fuse(x, scale, zero_point, axis):
        return NotImplemented
    state = observing, quantising, minimum, maximum, scale, zero_point
    settings = averaging, low, high, channel_axis, is_per_channel, is_symmetric
    _, _, *new = aten._fused_moving_avg_obs_fq_helper_functional(_extremes(x, axis), *state, *settings)
    return *_rounded(x, new[2], new[3], quantising != 0, (low, high), axis), *new


def _unfused(x: Tensor, state: Sequence[Tensor], key: str, host: object) -> Any:
    recipe, kernel = recipe_named(key), torch.ops.dynamo_subclass_fix.fake_quantize_kernel
    if recipe.observer is HistogramObserver or not _can_fuse(x, state[2], state[3], recipe.channel_axis):
        return kernel(x, state, key, host)
    settings = dict(recipe.observer_settings)
    _, _, *new = kernel(_extremes(x, recipe.channel_axis), state, key, host)
    limits = settings["quant_min"], settings["quant_max"]
    return [*_rounded(x, new[0], new[1], state[1] == 1, limits, recipe.channel_axis), *new]


def _can_fuse(x: Tensor, scale: Tensor, zero_point: Tensor, axis: int | None) -> bool:
    """False for the extremes themselves, which ends the recursion."""
    if (x.device.type, x.dtype, scale.dtype, zero_point.dtype) != ("cpu", torch.float32, torch.float32, torch.int32):
        return False
    if axis is not None and not (x.dim() > 1 and 0 <= axis < x.dim()):
        return False
    channels = 1 if axis is None else x.shape[axis]
    is_sized = scale.shape == zero_point.shape == (channels,)
    return is_sized and bool(x.numel() > 2 * channels) and _overflow_wraps(axis is not None) is not None


def _extremes(x: Tensor, axis: int | None) -> Tensor:
    others = [dim for dim in range(x.dim()) if dim != axis]
    return torch.cat([x.amin(others, keepdim=True), x.amax(others, keepdim=True)], others[0])


def _rounded(
    x: Tensor, scale: Tensor, zero_point: Tensor, is_on: Tensor, limits: tuple[int, int], axis: int | None
) -> tuple[Tensor, Tensor]:
    shape = [-1 if dim == axis else 1 for dim in range(x.dim())]
    result, mask = _formula(x, scale.view(shape), zero_point.view(shape), *limits, _overflow_wraps(axis is not None))
    # Inductor's loops store bytes many times as fast as booleans.
    flags = torch.where(mask | ~is_on, 1.0, 0.0).to(torch.uint8)
    return torch.where(is_on, result, x), torch.ops.dynamo_subclass_fix.as_mask(flags)


def _formula(
    x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int, overflow_wraps: bool | None
) -> tuple[Tensor, Tensor]:
    """The result, and where the gradient passes. NaN gets the lowest level."""
    level = torch.round(x * scale.reciprocal()) + zero_point
    is_above_low = (level >= low) & (level < 2.0**63) if overflow_wraps else level >= low
    result = (torch.where(is_above_low, level.clamp(max=high), low) - zero_point) * scale
    return result, is_above_low & (level <= high)


@functools.cache
def _overflow_wraps(is_per_channel: bool) -> bool | None:
    """Whether the installed kernel gives a huge value the lowest level. None if the formula cannot match it at all."""
    with _disable_current_modes(), torch.device("cpu"):
        unusual = torch.tensor([float("nan"), float("inf"), -float("inf"), 1e30, -1e30, 1e12], dtype=torch.float32)
        x = torch.cat([torch.arange(-40, 600, dtype=torch.float32) * 0.15, unusual])[None]
        parameters = torch.tensor([0.3], dtype=torch.float32), torch.tensor([3], dtype=torch.int32)
        if is_per_channel:
            expected = aten.fake_quantize_per_channel_affine_cachemask(x, *parameters, 0, 0, 255)
        else:
            is_on = torch.ones(1, dtype=torch.long)
            expected = aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams(x, *parameters, is_on, 0, 255)
        for wraps in (False, True):
            if all(map(torch.equal, _formula(x, *parameters, 0, 255, wraps), expected)):
                return wraps
    return None
