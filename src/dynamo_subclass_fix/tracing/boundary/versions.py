"""Leaves the `_version` of each input where eager would. A compiled graph counts one or two for any kind of write.

Autograd compares it before a backward pass, and programs key their caches on it.
"""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.output_graph import OutputGraph
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, Node

from dynamo_subclass_fix.torch_api.autograd import MARKS_WRITTEN_INPUTS_DIRTY
from dynamo_subclass_fix.torch_api.memory import assigns_data, set_version
from dynamo_subclass_fix.torch_api.targets import bare_name, is_writing, targets_of
from dynamo_subclass_fix.torch_api.tensors import (
    counters_of,
    has_history,
    is_flattenable,
    memory_of,
    storages_of,
    tensors_of,
    times_written,
)
from dynamo_subclass_fix.torch_api.trackers import DATA_HAS_OWN_VERSION
from dynamo_subclass_fix.tracing.backward.keeping import SETTLE_VERSIONS
from dynamo_subclass_fix.tracing.backward.saved import SavedTensors
from dynamo_subclass_fix.tracing.boundary.inference import IS_CALLED_IN_INFERENCE_MODE
from dynamo_subclass_fix.tracing.boundary.sharing import written_inputs
from dynamo_subclass_fix.tracing.classes import is_users_wrapper
from dynamo_subclass_fix.tracing.dispatch.data import is_written_through_data
from dynamo_subclass_fix.tracing.state import state_of

#: For inputs that are written, their place and the number of writes that eager counts for each of their `counters_of`.
Counts = list[tuple[int, list[int]]]


def _uncounted(graph: Graph) -> set[int]:
    """Older releases count no write to a fake by `tensor[index] = value`, or by a `_foreach_` function."""
    writes = (node for node in graph.nodes if node.target is operator.setitem or bare_name(node).startswith("foreach_"))
    targets = tensors_of(*(target for node in writes for target in targets_of(node)))
    return set().union(*(storages_of(fake) for fake in targets if not fake.is_inference() and not fake._version))


def _is_written_unseen(output: OutputGraph, node: Node) -> bool:
    """In inference mode on older releases, a fake view that a function such as `einsum` makes counts on its own."""
    if not IS_CALLED_IN_INFERENCE_MODE.get() or type(fake := node.meta["example_value"]) is not FakeTensor:
        return False
    views = tensors_of(*filter(times_written, node.graph.nodes)) if not fake._version else ()
    return any(storages_of(view) & storages_of(fake) for view in views) and not is_written_through_data(output, node)


def _is_only_replaced(node: Node, graph: Graph) -> bool:
    """Dynamo assigns a plain tensor's `.data` with `set_`, which counts where eager's assignment does not."""
    is_replaced = any(assigns_data(user) and user.args[0] is node for user in node.users)
    return is_replaced and all(assigns_data(each) for each in graph.nodes if is_writing(each))


def _is_written_as_a_wrapper(fake: Tensor, graph: Graph) -> bool:
    targets = tensors_of(*(target for node in graph.nodes for target in targets_of(node)))
    return any(is_flattenable(target) and storages_of(target) & storages_of(fake) for target in targets)


def _is_settled_before_saving(output: OutputGraph, node: Node) -> bool:
    is_plain_leaf = type(fake := node.meta["example_value"]) is FakeTensor and not has_history(fake)
    return is_plain_leaf and not MARKS_WRITTEN_INPUTS_DIRTY and is_written_through_data(output, node)


def eagers_counts(output: OutputGraph) -> Counts:
    graph, stand_ins, written, counts = output.root_tracer.graph, state_of(output).stand_ins, written_inputs(output), []
    inputs = [(node, node.meta["grapharg"].example) for node in graph.nodes if node.op == "placeholder"]
    ours = (node for node, example in inputs if id(example) in stand_ins or is_users_wrapper(type(example)))
    memory = memory_of(*ours)
    # An input that is left as it was would set back the counter of another that it shares.
    given = (storage for fake in tensors_of(*written) for storage in storages_of(fake))
    memory |= {storage for storage, count in collections.Counter(given).items() if count > 1}
    with torch._C.DisableTorchFunction():
        uncounted = _uncounted(graph)
        is_untrained = bool(written) and not any(fake.requires_grad for fake in tensors_of(*graph.nodes))
        for place, (node, example) in enumerate(inputs):
            is_known = type(example) in (Tensor, torch.nn.Parameter) or is_users_wrapper(type(example))
            fakes = counters_of(node.meta["example_value"]) if is_known and tensors_of(node) else []
            if not fakes or any(fake.is_inference() or storages_of(fake) & uncounted for fake in fakes):
                continue
            versions = [0] if _is_only_replaced(node, graph) else [fake._version for fake in fakes]
            if not DATA_HAS_OWN_VERSION and is_flattenable(fakes[0]) and _is_written_as_a_wrapper(fakes[0], graph):
                versions[0] = versions[0] or 1  # There, the fake of a wrapper's view counts apart from its base.
            is_ours = (
                bool(storages_of(fakes[0]) & memory)
                or not any(versions)
                or "_version" in output.root_tx.f_code.co_names
            )
            if not is_ours or not (node in written or any(versions)) or _is_written_unseen(output, node):
                continue
            is_unread = not any(versions) and not any(tensors_of(u) for u in node.users if not assigns_data(u))
            # The compiled backward pass may have saved the input under the version that the graph has given it.
            if (
                is_unread
                or is_untrained
                or _is_settled_before_saving(output, node)
                or SavedTensors.of(output).first_to_save(fakes[0]) is None
            ):
                counts.append((place, versions))
            elif not DATA_HAS_OWN_VERSION and is_flattenable(fakes[0]):
                counts.append((place, versions[:1]))  # It saves only the inner tensors, and counts nothing here.
    return counts


def with_versions(counts: Counts, run: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(_counting, counts, run) if counts else run


def _counting(counts: Counts, run: Callable[..., object], *inputs: Tensor) -> object:
    with torch._C.DisableTorchFunction():
        pairs = (pair for place, numbers in counts for pair in zip(counters_of(inputs[place]), numbers))
        aliases = (
            (each if is_flattenable(each) else Tensor._make_subclass(Tensor, each), count) for each, count in pairs
        )
        counted = [(alias, alias._version + count) for alias, count in aliases if not alias.is_inference()]
    targets = sorted(counted, key=operator.itemgetter(1))  # Inputs may share a counter, which the highest then has.

    def settle() -> None:
        for alias, version in targets:
            set_version(alias, version)

    token = SETTLE_VERSIONS.set(settle)
    try:
        return run(*inputs)
    finally:
        SETTLE_VERSIONS.reset(token)
        settle()
