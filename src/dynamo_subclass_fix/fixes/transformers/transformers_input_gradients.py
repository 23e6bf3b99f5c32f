"""Trace the hook that makes a frozen embedding's output require a gradient.

transformers and peft install it for gradient checkpointing, and it calls `output.requires_grad_(True)`, which no graph
can do. Leaving the call out would be wrong: a re-entrant checkpoint that runs outside the graph would silently give its
adapters no gradient. So the output is tied to a graph input that does require one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch._dynamo.variables import TensorVariable, UserFunctionVariable

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.trackers import Arguments, Keywords, Translator, pinned

# The hooks are closures that a model may have held since before this patch, so they are known by name.
_HOOK_NAMES = ("make_inputs_require_grad", "make_inputs_require_grads")


def install(seams: Seams) -> None:
    seams.wrap(TensorVariable, "call_method", _call_method, expects=("self", "tx", "name", "args", "kwargs"))


def _call_method(
    original: Callable[..., object],
    tensor: TensorVariable,
    tx: Translator,
    name: str,
    args: Arguments,
    kwargs: Keywords,
) -> object:
    is_hook = name == "requires_grad_" and tx.output.current_tx.f_code.co_name in _HOOK_NAMES
    if not (is_hook and _switches_gradient_on(tensor, [*args, *kwargs.values()])):
        return original(tensor, tx, name, args, kwargs)
    if torch.is_grad_enabled():
        tied = UserFunctionVariable(_tie).call_function(tx, [tensor, pinned(tx, _anchor(tensor.device))], {})
        # The call works in place, so everything that holds this tracker must see the change.
        tensor.proxy, tensor.requires_grad, tensor.has_grad_fn = tied.as_proxy(), True, True
    return tensor


def _switches_gradient_on(tensor: TensorVariable, flags: Arguments) -> bool:
    """Whether the call asks for a gradient on a value that the graph computed without one."""
    example = tensor.as_proxy().node.meta["example_value"]
    return (
        tensor.source is None
        and example.is_floating_point()
        and not example.requires_grad
        and all(flag.is_python_constant() and flag.as_python_constant() is True for flag in flags)
    )


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, tensor: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: object, gradient: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, gradient.new_zeros(1)  # An input that gets no gradient at all may be detached.


def _tie(tensor: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
    return _Tie.apply(tensor, anchor)


@functools.cache
def _anchor(device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        anchor = torch.zeros(1, device=device, requires_grad=True)
    anchor.register_post_accumulate_grad_hook(_drop_gradient)
    return anchor


def _drop_gradient(anchor: torch.Tensor) -> None:
    anchor.grad = None  # It may be a CUDA graph's output, which cannot be added to after the next replay.
