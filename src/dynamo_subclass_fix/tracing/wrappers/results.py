"""What a wrapper's own code has put on a result. AOTAutograd rebuilds results from one traced, flattened form."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch.fx import Graph, Node

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.introspection import DYNAMO_MARKS, store_attribute, stored_attributes
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.tensors import inner_names, metadata_of, storages_of, unflatten_wrapper
from dynamo_subclass_fix.tracing.classes import MISSING, is_users_wrapper
from dynamo_subclass_fix.tracing.wrappers.snapshots import is_compared_by_content, is_mutable, objects_within, snapshot

Run = Callable[..., Sequence[Any]]
#: The position of a result, the names that lead to a wrapper within it, and the name of one of its attributes.
_Address = tuple[int, tuple[str, ...], str]


def _wrappers_in(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Tensor]]:
    if is_users_wrapper(type(value)):
        yield path, value
        for name in inner_names(value):
            yield from _wrappers_in(getattr(value, name), (*path, name))


def _to_renew(fake: Tensor, existing: Container[int]) -> Iterator[tuple[str, object]]:
    """The attributes that hold an object which was made for this call, or that rebuilding would lose."""
    context = metadata_of(fake)
    if any(map(is_fake, objects_within(context))):
        happened = f"a {type(fake).__name__} is given metadata that holds a tensor"
        break_graph(Cause.WRAPPER_METADATA, happened, "List tensors in __tensor_flatten__")
    inner = {name: getattr(fake, name) for name in inner_names(fake)}
    with torch._C.DisableTorchFunction():
        size, stride = Tensor.size(fake), Tensor.stride(fake)
    rebuilt = stored_attributes(unflatten_wrapper(type(fake), inner, context, size, stride))
    for name, value in stored_attributes(fake).items():
        if name in inner or name.startswith(DYNAMO_MARKS):
            continue
        parts = list(objects_within(value, passing=existing))
        is_lost = (copy := rebuilt.get(name, MISSING)) is not value
        if any(isinstance(part, (torch.SymInt, torch.SymFloat)) or is_fake(part) for part in parts):
            if copy is MISSING and any(map(is_fake, parts)):
                break_graph(Cause.WRAPPER_UNFLATTENED, f"a {type(fake).__name__} is given the tensor `{name}`")
        elif any(is_mutable(part) and id(part) not in existing for part in parts) or (
            is_lost and snapshot(copy) != snapshot(value)
        ):
            yield name, value


def renew_attributes(graph: Graph, existing: Container[int]) -> Callable[[Run], Run]:
    """`existing` has the ids of the objects that were there before the call. The result wraps the compiled graph."""
    templates: dict[_Address, object] = {}
    for position, node in enumerate(list(graph.nodes)[-1].args[0]):
        fake = node.meta.get("example_value") if isinstance(node, Node) and node.op != "placeholder" else None
        for path, wrapper in _wrappers_in(fake):
            with torch._subclasses.fake_tensor.maybe_get_fake_mode(wrapper), torch.no_grad():  # type: ignore[union-attr]
                templates.update({(position, path, name): value for name, value in _to_renew(wrapper, existing)})
    addresses, values = list(templates), list(templates.values())
    parts = objects_within(values, passing=existing)
    shared = {id(part): part for part in parts if id(part) in existing or not is_compared_by_content(part)}

    def around(run: Run) -> Run:
        def renewing(*inputs: object) -> Sequence[Any]:
            results = run(*inputs)
            for (position, path, name), value in zip(addresses, copy.deepcopy(values, dict(shared))):
                store_attribute(functools.reduce(getattr, path, results[position]), name, value)
            return results

        return renewing if addresses else run

    return around


def keep_results_apart(graph: Graph) -> Callable[[Run], Run]:
    """A compiler may merge equal computations, and so give two wrappers the same inner tensor."""
    inner = []
    for position, node in enumerate(list(graph.nodes)[-1].args[0]):
        for path, wrapper in _wrappers_in(node.meta.get("example_value") if isinstance(node, Node) else None):
            plain = {name: getattr(wrapper, name) for name in inner_names(wrapper)}
            inner += [
                (position, path, name, storages_of(fake)) for name, fake in plain.items() if type(fake) is FakeTensor
            ]

    def around(run: Run) -> Run:
        def separating(*inputs: object) -> Sequence[Any]:
            results, owners = run(*inputs), dict[frozenset[int], set[int]]()
            for position, path, name, traced in inner:
                wrapper = functools.reduce(getattr, path, results[position])
                if owners.setdefault(frozenset(storages_of(getattr(wrapper, name))), traced) != traced:
                    store_attribute(wrapper, name, getattr(wrapper, name).clone())
            return results

        return separating if len({position for position, *_ in inner}) > 1 else run

    return around
