"""Results that are views from `no_grad()`. They require grad and pass none, which AOTAutograd cannot say."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node

from dynamo_subclass_fix.torch_api.memory import (
    cuts_history,
    is_in_an_input,
    making_stale_views,
    steps_in_one_memory,
    written_memory,
)
from dynamo_subclass_fix.torch_api.targets import is_reshaping, targets_of
from dynamo_subclass_fix.torch_api.tensors import (
    is_no_grad_view,
    is_stale,
    is_trained_leaf,
    storages_of,
    tensors_of,
    times_written,
)

Run = Callable[..., Sequence[Any]]


def _is_untrained_view(result: object) -> bool:
    fake = result.meta.get("example_value") if isinstance(result, Node) else None
    return type(fake) is FakeTensor and is_no_grad_view(fake) and is_trained_leaf(fake)


def _is_overwritten_by_another_input(view: Node) -> bool:
    """The fakes of an instance and of its plain view count their writes apart. One through `.data` counts for none."""
    later = itertools.dropwhile(lambda node: node is not view, view.graph.nodes)
    counted = filter(times_written, (each for node in later for each in targets_of(node) if not is_reshaping(node)))
    targets = tensors_of(*(node for node in counted if not any(map(cuts_history, steps_in_one_memory(node)))))
    fake = view.meta["example_value"]
    return any(each.requires_grad and storages_of(each) & storages_of(fake) for each in targets)


def remake_untrained_views(module: GraphModule) -> Callable[[Run], Run]:
    """Detach those whose base stays within the graph. The result wraps its compiled form, to make views again."""
    graph = module.graph
    ending = list(graph.nodes)[-1]
    results, remade = list(ending.args[0]), dict[int, tuple[bool, bool]]()
    views = [(at, result) for at, result in enumerate(results) if _is_untrained_view(result)]
    fakes = tensors_of(*ending.all_input_nodes) if views else ()
    sharers = collections.Counter(storage for fake in fakes for storage in storages_of(fake))
    given = set(map(id, tensors_of(*(node for node in graph.nodes if node.op == "placeholder")))) if views else ()
    written = written_memory(graph) if views else set()
    for at, view in views:
        fake = view.meta["example_value"]
        if is_alone := not is_in_an_input(graph, fake) and all(sharers[each] == 1 for each in storages_of(fake)):
            with graph.inserting_before(ending):
                results[at] = graph.call_method("detach", (view,))
            results[at].meta["example_value"] = fake.detach()
        was_stale = id(fake) not in given and (is_stale(fake) or _is_overwritten_by_another_input(view))
        # The version of a written input is set right after the graph, which would make a view from within it stale.
        if is_alone or was_stale or (id(fake) not in given and storages_of(fake) & written):
            remade[at] = (is_alone, was_stale)
    if not remade:
        return lambda run: run
    ending.args = (tuple(results),)
    module.recompile()
    return lambda run: functools.partial(_remaking, remade, run)


def _remaking(remade: dict[int, tuple[bool, bool]], run: Run, *inputs: object) -> list[object]:
    results = list(run(*inputs))
    with torch._C.DisableTorchFunction():
        for at, (is_alone, was_stale) in remade.items():
            view = _view_of_a_leaf(results[at]) if is_alone else results[at]
            results[at] = as_untrained_view(view, Tensor, was_stale)
    return results


def _view_of_a_leaf(values: Tensor) -> Tensor:
    """The leaf covers the whole storage, or else a later graph would make its fake with a write."""
    with torch.inference_mode(False), torch.no_grad():
        length = values.untyped_storage().nbytes() // values.element_size()
        leaf = values.as_strided((length,), (1,), 0).detach().requires_grad_()
        return leaf.as_strided(values.size(), values.stride(), values.storage_offset())


@torch._dynamo.disable
def as_untrained_view(tensor: Tensor, cls: type, was_stale: bool | None = None) -> Tensor:
    is_to_be_stale = is_stale(tensor) if was_stale is None else was_stale
    with torch.no_grad(), making_stale_views(tensor) if is_to_be_stale else contextlib.nullcontext():
        return Tensor.as_subclass(tensor, cls)
