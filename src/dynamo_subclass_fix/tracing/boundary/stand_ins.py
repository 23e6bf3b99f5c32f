"""Plain tensors that torch examines in place of instances, so that none of its probes runs a user's code."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

from dynamo_subclass_fix.torch_api.tensors import has_history, tensor_property
from dynamo_subclass_fix.tracing.classes import is_traced_class
from dynamo_subclass_fix.tracing.state import GraphState


class _NotALeaf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, anchor: Tensor, values: list[Tensor]) -> Tensor:
        return values[0]


def has_tangent(tensor: Tensor) -> bool:
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        return forward_ad.unpack_dual(tensor).tangent is not None


def stand_in_for(state: GraphState, real: Tensor, as_view: bool = True) -> Tensor:
    """It shares the storage and the place in autograd's view and leaf rules, but no gradient flows through it."""
    if id(real) in state.stand_in_of:
        return state.stand_in_of[id(real)]
    base = tensor_property(real, "_base") if as_view else None
    if base is not None and is_traced_class(type(base)):
        base = stand_in_for(state, base)
    requires_grad = tensor_property(real, "requires_grad")
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.inference_mode(Tensor.is_inference(real)):
        kind = torch.nn.Parameter if issubclass(type(real), torch.nn.Parameter) else Tensor
        plain = Tensor._make_subclass(kind, real, False)
        if base is not None and _is_simple_view(real, plain, base):
            plain = base.as_strided(plain.size(), plain.stride(), plain.storage_offset())
        elif has_history(real):
            plain = _NotALeaf.apply(torch.empty(0, requires_grad=True), [plain.detach()])
        else:
            plain.requires_grad_(requires_grad)
    state.stand_ins[id(plain)] = (plain, real)
    state.stand_in_of[id(real)] = plain
    return plain


def _is_simple_view(real: Tensor, plain: Tensor, base: Tensor) -> bool:
    return (
        type(plain) is Tensor
        and type(base) in (Tensor, torch.nn.Parameter)
        and (base.dtype, base.is_conj(), base.is_neg()) == (plain.dtype, plain.is_conj(), plain.is_neg())
        and base.untyped_storage()._cdata == plain.untyped_storage()._cdata
        and base.requires_grad == tensor_property(real, "requires_grad") == has_history(real)
    )
