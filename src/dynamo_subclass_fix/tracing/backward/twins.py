"""Nodes with the values of another, which the compiler can neither drop, as it would a `clone`, nor put off."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch._higher_order_ops import effects
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node

from dynamo_subclass_fix.torch_api.autograd import forbid_recomputing
from dynamo_subclass_fix.torch_api.operators import LIBRARY, define_operator

_NEGATIONS: dict[torch.dtype, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys((torch.half, torch.bfloat16, torch.float, torch.double, torch.cfloat, torch.cdouble), torch.neg),
    **dict.fromkeys((torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64), torch.bitwise_not),
}
_COPY = define_operator("kept_copy", "(Tensor tensor) -> Tensor", torch.clone, torch.clone)
# The compiler would put off any other operator until the backward pass, if nothing before that needs its result.
effects._register_effectful_op(_COPY, effects._EffectType.ORDERED)
torch.library.register_autograd(_COPY, lambda _, gradient: gradient, lib=LIBRARY)


def saved_twin(node: Node) -> Node:
    """It is made of two negations where they will do, since Inductor fuses those with the steps around them."""
    fake = node.meta.get("example_value")
    if type(fake) is not FakeTensor:
        return node
    negate = _NEGATIONS.get(fake.dtype)
    if negate is None or not _keeps_strides(negate, fake):
        return opaque_twin(node) if _keeps_strides(torch.clone, fake) else node
    for _ in range(2):
        node = node.graph.call_function(negate, (node,))
        node.meta["example_value"] = fake
        forbid_recomputing(node)
    return node


def opaque_twin(node: Node) -> Node:
    """This one also holds in the body of an `autograd.Function`, whose nodes' marks do not reach the compiler."""
    fake = node.meta.get("example_value")
    if type(fake) is not FakeTensor or fake.layout is not torch.strided:
        return node
    twin = node.graph.call_function(_COPY, (node,))
    twin.meta["example_value"] = fake
    return twin


def _keeps_strides(step: Callable[[Tensor], Tensor], fake: Tensor) -> bool:
    with torch.no_grad():
        return str(step(fake).stride()) == str(fake.stride())  # Comparing symbols would add guards.
