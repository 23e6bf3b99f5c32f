"""Keeping an operator out of CUDA graphs, whose replay repeats its kernels and none of its Python.

Such an operator needs both the tags and the operand. From 2.8 Inductor can capture around a tagged operator. Where it
does not, it gives up on any graph that has a tensor on the host.
"""

from __future__ import annotations

import torch

from dynamo_subclass_fix.compat.custom_ops import define_operator

UNCAPTURABLE = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []


def _on_host(device: torch.device | None = None) -> torch.Tensor:
    """Torch 2.1 fakes any operator without tensor arguments by passing it the meta device."""
    return torch.zeros(1, device=device or "cpu")


#: An operator, as Inductor overlooks the result of `empty`, and builds a C++ kernel for that of `zeros`.
host_operand = define_operator("host_operand", "(*, Device? device=None) -> Tensor", _on_host, _on_host)
