"""Let Inductor ask about an operation that it has removed as dead.

In a backward graph, torch 2.7 leaves such an operation among the users of a saved tensor, and later fails to find it.
A quantised convolution with a folded batch norm has one.
"""

from __future__ import annotations

from collections.abc import Callable

from torch._inductor.scheduler import BaseSchedulerNode, Scheduler

from dynamo_subclass_fix.patching.seams import Seams


def install(seams: Seams) -> None:
    seams.wrap(Scheduler, "get_fused_node", _fused_node_of, expects=("self", "node"))


def _fused_node_of(original: Callable[..., object], scheduler: Scheduler, node: BaseSchedulerNode) -> object:
    if node.get_first_name() in scheduler.name_to_fused_node:
        return original(scheduler, node)
    return node  # It is fused with nothing.
