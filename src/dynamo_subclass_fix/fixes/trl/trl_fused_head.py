"""Run TRL's chunked log-probabilities, and their gradient, each as one operator that calls the library's own code.

They loop over the vocabulary and reuse one buffer. Unrolled into a graph, that would keep all the logits, which is what
the function is there to avoid.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from trl.kernels.chunked_logprob import ChunkedLogProbFunction
from trl.trainer import utils

from dynamo_subclass_fix.opaque_ops import opaque
from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.comptime import Asked, ask
from dynamo_subclass_fix.torch_api.frames import is_dynamo_tracing, never_a_root_frame
from dynamo_subclass_fix.torch_api.operators import active_autocasts

Tensors = tuple[Any, ...]
_OPTIONAL_RESULTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
#: The places, among what the library saves for backward, of the values that it has computed for each token.
_COMPUTED = (4, 5, 6, 7, 10, 11, 12)


def install(seams: Seams) -> None:
    seams.replace(utils, "_ChunkedLogProbFunction", _Head)
    seams.wrap(utils, "align_module_device", _align, expects=("module",))
    seams.wrap(utils, "_use_triton", _leaves_out_padding, expects=("device",))


@never_a_root_frame
def _align(original: Callable[..., object], module: torch.nn.Module, *args: object, **kwargs: object) -> object:
    """It has nothing to do unless the head is offloaded, and older releases cannot enter a `@contextmanager`."""
    is_offloaded = getattr(getattr(module, "_hf_hook", None), "offload", False)
    if is_dynamo_tracing() and not (args or kwargs or is_offloaded):
        return contextlib.nullcontext()
    return original(module, *args, **kwargs)


@never_a_root_frame
def _leaves_out_padding(original: Callable[..., bool], device: torch.device) -> bool:
    """On a GPU, TRL picks out the labelled tokens. Their number depends on data, so a graph scores all, as on a CPU."""
    return not is_dynamo_tracing() and original(device)


class _Head:
    @staticmethod
    @never_a_root_frame
    def apply(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, *others: Any) -> Tensors:
        if not is_dynamo_tracing() or len(others) != 7:
            return ChunkedLogProbFunction.apply(hidden, weight, bias, targets, *others)
        *settings, wanted, support_ids, score_ids = others
        needs = (hidden.requires_grad, weight.requires_grad, bias is not None and bias.requires_grad)
        dtype = ask(_autocast_dtype, None, (hidden.device.type,))
        options = (*settings, tuple(wanted))
        scores = score_tokens(
            hidden, weight, bias, targets, support_ids, score_ids, options, needs, dtype or hidden.dtype
        )
        # The operator keeps its results for backward, and the caller may write to these. Three have no gradient.
        copies = [None if each is None else each.clone() for each in scores[:6]]
        return (*copies[:2], *[None if each is None else each.detach() for each in copies[2:5]], copies[5])


def _autocast_dtype(asked: Asked, device_type: str) -> torch.dtype | None:
    return dict(active_autocasts()).get(device_type)


class _Context:
    """Takes the place of autograd's context, as the library's function runs outside autograd here."""

    saved_tensors: Tensors
    needs_input_grad: tuple[bool, ...]
    compute_dtype: torch.dtype

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """The compiler gives zeros for an unused result either way."""

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        """`_Head.apply` detaches them."""


def _like(
    hidden: Tensor, weight: Tensor, bias: Any, targets: Tensor, support_ids: Any, score_ids: Any, options: Any, *_: Any
) -> Tensors:
    def per_token(dtype: torch.dtype = torch.float32) -> Tensor:
        return hidden.new_empty(hidden.shape[:1], dtype=dtype)

    optional = [
        per_token(torch.bool if name == "is_top1" else torch.float32) if name in options[-1] else None
        for name in _OPTIONAL_RESULTS
    ]
    scored = None if score_ids is None else hidden.new_empty(score_ids.shape, dtype=torch.float32)
    return (per_token(), *optional, scored, *[per_token() for _ in _COMPUTED[:-1]], per_token(targets.dtype))


def _gradients(grads: Tensors, results: Tensors, *arguments: Any) -> Tensors:
    hidden, weight, bias, targets, support_ids, score_ids, options, needs, dtype = arguments
    context, ids = _Context(), [None if each is None else each[:0] for each in (support_ids, score_ids)]
    # A call on no tokens costs nothing, and leaves the library's settings in the context.
    shown = ChunkedLogProbFunction.forward(context, hidden[:0], weight, bias, targets[:0], *options, *ids)
    saved = [hidden, weight, bias, targets, *[None] * 4, support_ids, score_ids, *[None] * 3]
    for place, value in zip(_COMPUTED, results[-len(_COMPUTED) :]):
        saved[place] = value
    context.saved_tensors, context.needs_input_grad, context.compute_dtype = tuple(saved), needs, dtype
    given = iter(grads)
    with torch.autocast(hidden.device.type, enabled=False):
        found = ChunkedLogProbFunction.backward(context, *(None if each is None else next(given) for each in shown))
    return tuple(gradient for gradient, argument in zip(found, arguments[:-3]) if argument is not None)


@opaque(like=_like, backward=_gradients, pure=True)
def score_tokens(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    support_ids: Tensor | None,
    score_ids: Tensor | None,
    options: Tensors,
    needs: tuple[bool, ...],
    dtype: torch.dtype,
) -> Tensors:
    context = _Context()
    scores = ChunkedLogProbFunction.forward(context, hidden, weight, bias, targets, *options, support_ids, score_ids)
    return (*scores, *(context.saved_tensors[place].clone() for place in _COMPUTED))
