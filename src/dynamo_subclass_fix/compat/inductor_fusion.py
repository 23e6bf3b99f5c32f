"""Keep one of Inductor's buffers out of fused loops."""

from typing import Any

from torch._inductor.virtualized import V

from dynamo_subclass_fix.compat.release import RELEASE

CAN_PREVENT_FUSION = RELEASE >= (2, 5)


def prevent_fusion(buffer: Any) -> None:
    V.graph.no_fuse_buffer_names.add(buffer.get_name())
