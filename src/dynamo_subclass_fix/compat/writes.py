"""Whether traced code has changed a tensor in place."""

from __future__ import annotations

import torch


def times_written(node: torch.fx.Node) -> int | None:
    """None if it is no tensor or counts no writes, as before 2.8 one that was made in inference mode."""
    fake = node.meta.get("example_value")
    with torch._C.DisableTorchFunction():
        return fake._version if isinstance(fake, torch.Tensor) and not fake.is_inference() else None
