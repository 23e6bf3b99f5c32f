"""Operators that the compiler cannot see into. They stay defined after `revert()`: old torch cannot undo that."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.ao.quantization import FakeQuantize

from dynamo_subclass_fix.fixes.qat.buffers import is_only_sized
from dynamo_subclass_fix.torch_api.operators import LIBRARY, UNCAPTURABLE, tagged

#: The state that `fake_quantize` takes starts with these, and goes on with the observer's buffers.
SWITCHES = ("observer_enabled", "fake_quant_enabled")
PARAMETERS = ("scale", "zero_point")


class Recipe(NamedTuple):
    """All of a `FakeQuantize` but its tensors."""

    #: None where the parameters are fixed.
    observer: type | None
    observer_buffers: tuple[str, ...]
    observer_settings: tuple[tuple[str, Any], ...]
    #: None for per-tensor quantisation.
    channel_axis: int | None

    def register(self) -> str:
        """The text by which a graph names the recipe. It spells the recipe out, because caches hash the graph."""
        key = repr(tuple(self)).replace("'", "")
        _recipes[key] = self
        return key


_recipes: dict[str, Recipe] = {}
recipe_named = _recipes.__getitem__


def _module(cls: Any, attributes: dict[str, object]) -> Any:
    module = cls.__new__(cls)
    torch.nn.Module.__init__(module)
    vars(module).update(attributes)
    return module


def _fake_quantize(x: Tensor, state: list[Tensor], key: str, host: object) -> list[Tensor]:
    """Gives the result, the mask of its gradient, and the new state without the switches."""
    recipe, settings = _recipes[key], dict(_recipes[key].observer_settings)
    observing, quantising = state[:2]
    scale, zero_point, *statistics = new_state = [tensor.clone() for tensor in state[2:]]
    if recipe.observer is not None:
        observer = _module(recipe.observer, {**settings, **dict(zip(recipe.observer_buffers, statistics))})
        switches = {"observer_enabled": observing, "fake_quant_enabled": (0,)}
        parts = {"activation_post_process": observer, "scale": scale, "zero_point": zero_point}
        _module(FakeQuantize, {**switches, **parts}).forward(x)
        if recipe.channel_axis is not None and is_only_sized(observer):
            scale, zero_point = scale[:1], zero_point[:1]  # As in eager, which refuses to quantise with them.

    limits = settings["quant_min"], settings["quant_max"]
    if quantising[0] != 1:
        result, mask = x.clone(), torch.ones_like(x, dtype=torch.bool)
    elif recipe.channel_axis is None:
        quantise = torch._fake_quantize_per_tensor_affine_cachemask_tensor_qparams
        result, mask = quantise(x, scale, zero_point, quantising.long(), *limits)
    else:
        quantise = torch.ops.aten.fake_quantize_per_channel_affine_cachemask
        result, mask = quantise(x, scale, zero_point, recipe.channel_axis, *limits)
    return [result, mask, *new_state]


def _describe_fake_quantize(x: Tensor, state: list[Tensor], key: str, host: object) -> list[Tensor]:
    return [torch.empty_like(x), torch.empty_like(x, dtype=torch.bool), *map(torch.empty_like, state[2:])]


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, state: list[Tensor], key: str, host: object) -> tuple[Tensor, ...]:
        with torch._C._AutoDispatchBelowAutograd():
            outputs = torch.ops.dynamo_subclass_fix.fake_quantize(x, state, key, host)
        ctx.save_for_backward(outputs[1])
        ctx.mark_non_differentiable(*outputs[1:])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *unused: object) -> tuple[Tensor | None, ...]:
        return gradient * ctx.saved_tensors[0], None, None, None


# Inductor will not call an operator that it has a decomposition for, so what is left then has another name.
for _name in ("fake_quantize", "fake_quantize_kernel"):
    # Reading the switches waits for the GPU.
    LIBRARY.define(f"{_name}(Tensor x, Tensor[] state, str recipe, Tensor? host) -> Tensor[]", **tagged(UNCAPTURABLE))
    LIBRARY.impl(_name, _fake_quantize, "CompositeExplicitAutograd")
    LIBRARY.impl(_name, _describe_fake_quantize, "Meta")
LIBRARY.impl("fake_quantize", lambda *arguments: list(_StraightThrough.apply(*arguments)), "Autograd")

# Unlike `clone`, this is neither optimised away nor recomputed in backward.
LIBRARY.define("snapshot(Tensor x) -> Tensor")
LIBRARY.impl("snapshot", torch.clone, "CompositeExplicitAutograd")
LIBRARY.impl("snapshot", torch.empty_like, "Meta")

# Inductor would fold a cast into the loop that makes the bytes.
LIBRARY.define("as_mask(Tensor flags) -> Tensor")
LIBRARY.impl("as_mask", lambda flags: flags.clone().view(torch.bool), "CompositeExplicitAutograd")
LIBRARY.impl("as_mask", lambda flags: torch.empty_like(flags, dtype=torch.bool), "Meta")
