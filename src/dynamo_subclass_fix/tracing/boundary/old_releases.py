"""How releases differ in what they make of a graph, and of `checkpoint`, `autograd.Function` or `cond` within it."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.variables import VariableTracker, higher_order_ops
from torch._functorch import config as functorch_config
from torch.fx import Graph, GraphModule, Node

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.autograd import MARKS_WRITTEN_INPUTS_DIRTY, keeps_graph
from dynamo_subclass_fix.torch_api.compilation import Compiled, has_failed, restart
from dynamo_subclass_fix.torch_api.release import RELEASE
from dynamo_subclass_fix.torch_api.tensors import base_of, has_history, is_trained_leaf, memory_of, tensors_of
from dynamo_subclass_fix.torch_api.trackers import Original, Translator
from dynamo_subclass_fix.tracing.state import has_met_a_subclass

_REGIONS = "torch._dynamo.variables.invoke_subgraph"
#: From 2.10 `checkpoint` and `autograd.Function` return the very trackers that their bodies made.
BODIES_KEEP_THEIR_TRACKERS = RELEASE >= (2, 10)
#: From 2.14 the compiler counts the step that raises for a singular matrix as an effect.
DROPS_CHECKS_OF_LINEAR_ALGEBRA = RELEASE < (2, 14)
#: The functions that trace one body. Each takes `(tx, f, sub_args, sub_kwargs, description)`.
BODY_TRACERS = ("speculate_subgraph", "speculate_subgraph_with_auto_output_flattening")[
    : 1 + BODIES_KEEP_THEIR_TRACKERS
]


def without_dispatch(operator: VariableTracker, call_function: Original) -> Original:
    """From 2.9 Dynamo offers `checkpoint` itself to `__torch_function__`, which eager never does."""
    if RELEASE >= (2, 9) and isinstance(operator, higher_order_ops.CheckpointHigherOrderVariable):
        return type(operator)._call_function  # type: ignore[attr-defined]
    return call_function


def order_inputs_of_forward(tx: Translator) -> None:
    """Call this after a backward. What it alone uses has joined the forward's inputs, but ahead of the symbolic sizes.

    The call passes them in the order in which they were lifted, so the backward would be given a size for a tensor.
    """
    forward = tx.output.current_tracer
    if forward.parent is None:
        return
    for inner in forward.lifted_freevars.values():
        last = [node for node in forward.graph.nodes if node.op == "placeholder"][-1]
        if inner.node is not last:
            last.append(inner.node)


def is_escaped_alias(error: RuntimeError) -> bool:
    """Newer releases allow side effects in a forward, and then crash if its backward uses a view made there."""
    return "created inside a higher-order op subgraph aliases an input or output" in str(error)


def region_operator() -> type | None:
    """The tracker of a `nested_compile_region`. Its first argument is the region's function."""
    module = importlib.import_module(_REGIONS) if RELEASE >= (2, 12) else higher_order_ops
    return getattr(module, "InvokeSubgraphHigherOrderVariable", None)


def trace_regions_anew(seams: Seams) -> None:
    """From 2.12 a `nested_compile_region` is reused if its guards hold for other arguments. They miss the class."""

    def is_off(tx: Translator) -> bool:
        return has_met_a_subclass(tx.output) or has_failed(tx, _REGIONS)

    def is_reuse_eligible(original: Callable[..., bool], tx: Translator, *args: object, **kwargs: object) -> bool:
        # Where the user gives a hash function, it is an error to answer no.
        return bool(kwargs.get("has_reuse_hash_fn")) if is_off(tx) else original(tx, *args, **kwargs)

    def unless_off(original: Callable[..., object], tx: Translator, *args: object, **kwargs: object) -> object:
        return None if is_off(tx) else original(tx, *args, **kwargs)

    def reuse(original: Callable[..., object], tx: Translator, *args: object, **kwargs: object) -> object:
        result = original(tx, *args, **kwargs)
        if has_met_a_subclass(tx.output):
            restart(tx, [_REGIONS], "a reused nested_compile_region has a tensor subclass among its weights")
        return result

    if RELEASE >= (2, 12):
        module = importlib.import_module(_REGIONS)
        seams.wrap(module, "is_reuse_eligible", is_reuse_eligible, ("tx",))
        seams.wrap(module, "stamp_out_subgraph", reuse, ("tx",))
        for name in ("save_reuse_entry", "find_reuse_match", "find_reuse_entry_by_key"):
            seams.wrap(module, name, unless_off, ("tx",))


def loses_a_requires_grad(graph: Graph) -> bool:
    """A view from `no_grad()` passes no gradient, yet its results require one. The compiler may say they do not."""

    def is_such_a_view(fake: Tensor) -> bool:
        return is_trained_leaf(fake) and base_of(fake) is not fake

    def depends_on_them_alone(user: Node) -> bool:
        return all(is_such_a_view(fake) for fake in tensors_of(*user.all_input_nodes) if fake.requires_grad)

    steps = (node for node in graph.nodes if node.op != "placeholder")
    users = (user for node in steps if any(map(is_such_a_view, tensors_of(node))) for user in node.users)
    recorded = (user for user in users if any(map(has_history, tensors_of(user))))
    return any(RELEASE < (2, 5) or depends_on_them_alone(user) for user in recorded)


def keeping_results_apart(graph: Graph) -> contextlib.AbstractContextManager[object]:
    """The compiler of 2.4 computes equal results of a graph with a backward pass once, and returns that twice."""
    fakes = tensors_of(*list(graph.nodes)[-1].all_input_nodes) if RELEASE < (2, 5) else []
    may_be_equal = len({(fake.dtype, str(fake.shape)) for fake in fakes}) < len(fakes)
    return functorch_config.patch(cse=False) if may_be_equal else contextlib.nullcontext()  # type: ignore[attr-defined]


def returns_a_written_leaf(graph: Graph, written: Iterable[Node]) -> bool:
    """Torch 2.4 gives such an instance's alias the graph's own history, through which a view passes no gradient."""
    leaves = (node for node in written if MARKS_WRITTEN_INPUTS_DIRTY and any(map(is_trained_leaf, tensors_of(node))))
    results = (node for node in list(graph.nodes)[-1].all_input_nodes if any(map(has_history, tensors_of(node))))
    return bool(memory := memory_of(*leaves)) and bool(memory & memory_of(*results))


def keep_retained_pass_off_the_disk(function: Any) -> None:
    """On torch 2.6, Inductor's cache may serve a backward pass that overwrites what a retained graph needs again."""
    if RELEASE != (2, 6):
        return
    backward = function.backward

    @torch._dynamo.disable  # `backward()` may be called while Dynamo looks for frames.
    def run(*args: object) -> object:
        if function.compiled_bw is not None or not keeps_graph():
            return backward(*args)
        with importlib.import_module("torch._inductor.config").patch(fx_graph_cache=False, fx_graph_remote_cache=False):
            return backward(*args)

    function.backward = staticmethod(run)


def take_out_written_inputs(module: GraphModule, written: Collection[Node]) -> Callable[[Compiled], Compiled]:
    """Before 2.16, AOTAutograd may put one that is returned in the place of another result, if several are written.

    So the graph no longer returns them, and what this gives puts them back.
    """
    if RELEASE >= (2, 16) or len(written) < 2:
        return lambda compiled: compiled
    nodes = list(module.graph.nodes)
    inputs, results = [node for node in nodes if node.op == "placeholder"], nodes[-1].args[0]
    places = {id(fake): at for at, node in enumerate(inputs) if node in written for fake in tensors_of(node)}
    fakes = (node.meta.get("example_value") if isinstance(node, Node) else None for node in results)
    taken = {at: places[id(fake)] for at, fake in enumerate(fakes) if id(fake) in places}
    if not taken:
        return lambda compiled: compiled
    nodes[-1].args = (tuple(node for at, node in enumerate(results) if at not in taken),)
    module.recompile()

    def put_back(compiled: Compiled, *given: object) -> list[object]:
        rest = iter(compiled(*given))
        return [given[taken[at]] if at in taken else next(rest) for at in range(len(results))]

    return lambda compiled: functools.partial(put_back, compiled)
