"""Keeping an operator out of CUDA graphs, whose replay repeats its kernels and none of its Python.

Such an operator needs both the tags and the operand. From 2.10 Inductor can capture around a tagged operator. Where
it does not, it gives up on any graph that has a tensor on the host.
"""

from __future__ import annotations

import torch

from dynamo_subclass_fix.compat.custom_ops import define_operator
from dynamo_subclass_fix.compat.release import RELEASE

UNCAPTURABLE = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []


def _on_host(device: torch.device | None = None) -> torch.Tensor:
    """Torch 2.1 fakes any operator without tensor arguments by passing it the meta device."""
    return torch.arange(2, device=device or "cpu")  # Torch 2.4 would turn equal values into a C++ kernel.


def _describe(device: torch.device | None = None) -> torch.Tensor:
    """Torch 2.8 and 2.9 capture the unpacking of a tagged operator's results, and then fail at the tuple."""
    if (2, 8) <= RELEASE < (2, 10):
        from torch._inductor.virtualized import NullHandler, V

        if not isinstance(V.graph, NullHandler):
            V.graph.disable_cudagraphs_reason = "an operator of dynamo_subclass_fix that must run at every call"
    return _on_host(device)


#: An operator, as Inductor overlooks the result of `empty`, and builds a C++ kernel for that of `zeros`.
host_operand = define_operator("host_operand", "(*, Device? device=None) -> Tensor", _on_host, _describe)
