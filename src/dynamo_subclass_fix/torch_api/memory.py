"""Which memory a graph writes to, and whether real tensors share any."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, Node

from dynamo_subclass_fix.torch_api.release import RELEASE
from dynamo_subclass_fix.torch_api.targets import called_name, is_reshaping, is_writing, targets_of
from dynamo_subclass_fix.torch_api.tensors import (
    base_of,
    counters_of,
    is_flattenable,
    leaves_of,
    memory_of,
    storages_of,
    tensors_of,
    times_written,
)

_UNREACHED_VERSION = 2**31 - 1

storage_address = vars(torch._C)["_storage_address"]


def assigns_data(node: Node) -> bool:
    """Whether it is how Dynamo assigns the `.data` of a plain tensor."""
    return node.target is Tensor.set_ or called_name(node) == "shallow_copy_data_"


def cuts_history(node: Node) -> bool:
    return called_name(node) in ("detach", "_get_data_attr")


def written_memory(graph: Graph, by_wrappers: Iterable[int] = ()) -> set[int]:
    """Names count as well as versions, since tensors that are made in inference mode have none."""
    targets: list[Node] = []
    for node in graph.nodes:
        targets += [node] if times_written(node) else []
        targets += targets_of(node)
    return set(by_wrappers).union(*(storages_of(fake) for fake in tensors_of(*targets) if not is_flattenable(fake)))


def reshaped_in_place(graph: Graph) -> set[int]:
    """The ids of the fakes that are the targets of such a write."""
    targets = (target for node in graph.nodes for target in targets_of(node) if is_reshaping(node))
    return set(map(id, tensors_of(*targets)))


def _may_write(node: Node) -> bool:
    """Only torch's own operations tell by their names."""
    is_torchs = node.op != "call_module" and not isinstance(
        node.target, (torch._ops.OperatorBase, torch._ops.OpOverloadPacket, types.FunctionType)
    )
    return is_writing(node) or not is_torchs


def start_counting_writes(node: Node) -> None:
    """Faking an input that shares its memory with an earlier one counts as a write, to either of them."""
    with torch._C.DisableTorchFunction():
        if node.op != "placeholder" or not (fakes := _with_counts(node)):
            return
        forget_false_writes(node.graph)
        others = _with_counts(*(each for each in node.graph.nodes if each.op == "placeholder" and each is not node))
        counting = {id(base_of(other)) for other in others}
        for fake in (fake for fake in fakes if id(base_of(fake)) not in counting):
            set_version(fake, 0)


def forget_false_writes(graph: Graph) -> None:
    """As long as the graph has made none, every count on an input is false."""
    with torch._C.DisableTorchFunction():
        fakes = _with_counts(*(node for node in graph.nodes if node.op == "placeholder"))
        for fake in () if not fakes or any(map(_may_write, graph.nodes)) else fakes:
            set_version(fake, 0)


def set_version(tensor: Tensor, version: int) -> None:
    arguments = (tensor, version) if RELEASE < (2, 7) else ((tensor,), (version,))
    vars(torch._C._autograd)["_unsafe_set_version_counter"](*arguments)


@contextlib.contextmanager
def making_stale_views(tensor: Tensor) -> Iterator[None]:
    """Autograd takes a view that is made in here for one whose memory has been written since."""
    version = tensor._version
    set_version(tensor, _UNREACHED_VERSION)
    try:
        yield
    finally:
        set_version(tensor, version)


def _with_counts(*nodes: Node) -> list[Tensor]:
    counters = (counter for fake in tensors_of(*nodes) for counter in counters_of(fake))
    return [counter for counter in counters if not counter.is_inference() and counter._version]


def steps_in_one_memory(node: Node) -> Iterator[Node]:
    """The node, and each one before it that its tensor is a view of, or the result of a write to."""
    memory = memory_of(node)
    while any(storages_of(fake) & memory for fake in tensors_of(node)):
        yield node
        if not node.all_input_nodes:
            return
        node = node.all_input_nodes[0]


def is_in_an_input(graph: Graph, fake: Tensor) -> bool:
    inputs, memory = tensors_of(*(node for node in graph.nodes if node.op == "placeholder")), storages_of(fake)
    return any(storages_of(each) & memory for each in inputs)


def span_of(tensor: Tensor) -> int:
    """How many elements of its storage lie from its first to its last."""
    return 1 + sum(stride * (size - 1) for size, stride in zip(Tensor.size(tensor), Tensor.stride(tensor)))


def static_place(fake: Tensor) -> tuple[int, int, tuple[int, ...]] | None:
    """Where its elements start and end, and its strides. None if it has gaps, or a size that may change."""
    if type(fake) is not FakeTensor or fake.layout is not torch.strided or fake.is_nested:
        return None
    if not all(type(number) is int for number in (*fake.shape, *fake.stride(), fake.storage_offset())):
        return None
    start, span = int(fake.storage_offset()), span_of(fake)
    return (start, start + span, fake.stride()) if span <= fake.numel() else None


def may_overlap(fake: Tensor, other: Tensor) -> bool:
    if not storages_of(fake) & storages_of(other):
        return False
    first, second = static_place(fake), static_place(other)
    return not (first and second and fake.dtype == other.dtype) or (first[0] < second[1] and second[0] < first[1])


def _extent(tensor: Tensor) -> tuple[int, int]:
    if tensor.layout is not torch.strided or tensor.is_meta or not torch._C._has_storage(tensor) or not tensor.numel():
        return 0, 0
    return (start := tensor.data_ptr()), start + span_of(tensor) * tensor.element_size()


def is_any_shared(inputs: Sequence[Tensor], is_written: Sequence[bool]) -> bool:
    """Whether a tensor that is written overlaps another. `is_written` has an entry for each innermost tensor."""
    with torch._C.DisableTorchFunction():
        leaves = (leaf for each in inputs for leaf in leaves_of(each))
        extents = sorted((*_extent(leaf), flag) for leaf, flag in zip(leaves, is_written))
    reach = reach_of_written = 0
    for start, end, flag in extents:
        if start < (reach if flag else reach_of_written):
            return True
        reach, reach_of_written = max(reach, end), max(reach_of_written, end * flag)
    return False
