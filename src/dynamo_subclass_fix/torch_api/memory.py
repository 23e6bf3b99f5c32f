"""Which memory a graph writes to, and whether real tensors share any."""

from __future__ import annotations

import contextlib
import operator
import types
import weakref
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.fx import Graph, Node

from dynamo_subclass_fix.torch_api.release import RELEASE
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

_IN_PLACE = "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul".split()  # noqa: SIM905
_WRITING_OPERATORS = {operator.setitem, *(getattr(operator, f"i{name}") for name in _IN_PLACE)}
_WRITING_METHODS = {"__setitem__", *(f"__i{name}__" for name in _IN_PLACE)}
_UNREACHED_VERSION = 2**31 - 1
_COUNTING: weakref.WeakSet[Graph] = weakref.WeakSet()

storage_address = vars(torch._C)["_storage_address"]


def _name_of(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def bare_name(node: Node) -> str:
    """That of its target, without an overload or the underscores of a special or an in-place form."""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0].strip("_")


def is_writing(node: Node) -> bool:
    """Whether it changes its first argument, as its name tells."""
    name = _name_of(node)
    is_named_so = name in _WRITING_METHODS or (
        name.endswith("_") and name not in ("and_", "or_") and not name.endswith("__")
    )
    is_call = node.op in ("call_function", "call_method")
    return is_call and (is_named_so or node.target in _WRITING_OPERATORS or bool(node.kwargs.get("inplace")))


def assigns_data(node: Node) -> bool:
    """Whether it is how Dynamo assigns the `.data` of a plain tensor."""
    return node.target is Tensor.set_ or _name_of(node) == "shallow_copy_data_"


def cuts_history(node: Node) -> bool:
    return _name_of(node) in ("detach", "_get_data_attr")


def written_memory(graph: Graph, by_wrappers: Iterable[int] = ()) -> set[int]:
    """Names count as well as versions, since tensors that are made in inference mode have none."""
    targets: list[Node] = []
    for node in graph.nodes:
        targets += [node] if times_written(node) else []
        targets += node.all_input_nodes[:1] if is_writing(node) else []
        targets += [out] if isinstance(out := node.kwargs.get("out"), Node) else []
    return set(by_wrappers).union(*(storages_of(fake) for fake in tensors_of(*targets) if not is_flattenable(fake)))


def is_reshaping(write: Node) -> bool:
    """Whether it gives its target other sizes, strides or memory, as when Dynamo assigns a plain tensor's `.data`."""
    return has_tag(_name_of(write), torch.Tag.inplace_view)


def has_tag(name: str, tag: torch.Tag) -> bool:
    """Whether any overload of ATen's operator of this name has."""
    packet = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if isinstance(packet, torch._ops.OpOverloadPacket) else ()
    return any(tag in getattr(packet, each).tags for each in overloads)


def reshaped_in_place(graph: Graph) -> set[int]:
    """The ids of the fakes that are the targets of such a write."""
    targets = (node.all_input_nodes[0] for node in graph.nodes if is_writing(node) and is_reshaping(node))
    return set(map(id, tensors_of(*targets)))


def _may_write(node: Node) -> bool:
    """Only torch's own operations tell by their names."""
    is_torchs = node.op != "call_module" and not isinstance(
        node.target, (torch._ops.OperatorBase, torch._ops.OpOverloadPacket, types.FunctionType)
    )
    return is_writing(node) or "out" in node.kwargs or not is_torchs


def start_counting_writes(node: Node) -> None:
    """Faking an input that shares its memory with an earlier one counts as a write, to either of them.

    The first call for a graph also sees to the inputs that came before any subclass.
    """
    with torch._C.DisableTorchFunction():
        if node.op != "placeholder" or (node.graph in _COUNTING and not _with_counts(node)):
            return
        _COUNTING.add(node.graph)
        fakes = _with_counts(*(each for each in node.graph.nodes if each.op == "placeholder"))
        if any(map(_may_write, node.graph.nodes)):
            others = _with_counts(*(each for each in node.graph.nodes if each.op == "placeholder" and each is not node))
            counting = {id(base_of(other)) for other in others}
            fakes = [fake for fake in fakes if id(base_of(fake)) not in counting]
        for fake in fakes:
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
