"""What the fake value of a node in Dynamo's graph tells."""

from __future__ import annotations

import torch
from torch.utils._pytree import tree_leaves


def tensors_of(*nodes: torch.fx.Node) -> list[torch.Tensor]:
    values = tree_leaves([node.meta.get("example_value") for node in nodes])
    return [value for value in values if isinstance(value, torch.Tensor)]


def times_written(node: torch.fx.Node) -> int | None:
    """None if it is no tensor or counts no writes, as before 2.8 one that was made in inference mode."""
    fake = node.meta.get("example_value")
    with torch._C.DisableTorchFunction():
        return fake._version if isinstance(fake, torch.Tensor) and not fake.is_inference() else None
