"""Passing instances to the compiled graph. Their overrides are in it already, and must not fire again."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import AttrSource, Source, TensorPropertySource
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node

from dynamo_subclass_fix.torch_api.bytecode import emit_call
from dynamo_subclass_fix.torch_api.dispatch_state import has_inlined_modes, modes_suspended
from dynamo_subclass_fix.torch_api.frames import never_a_root_frame
from dynamo_subclass_fix.torch_api.tensors import tensors_of
from dynamo_subclass_fix.torch_api.trackers import const
from dynamo_subclass_fix.tracing.boundary.stand_ins import has_history
from dynamo_subclass_fix.tracing.classes import (
    NO_DISPATCH,
    find_in_mro,
    is_from_torch,
    is_torch_code,
    is_traced_class,
    overridden_names,
)
from dynamo_subclass_fix.tracing.dispatch.inlining import names_used
from dynamo_subclass_fix.tracing.state import existing_state

Compiled = Callable[..., Any]
_as_subclass = Tensor.as_subclass
# Quantised weights override these, and torch calls them on an input only where the graph says so.
_MOVES = frozenset(("to", "cpu", "cuda", "xpu"))


@never_a_root_frame
def measure(tensor: Tensor, method: str, *dim: int) -> object:
    with torch._C.DisableTorchFunction():
        return getattr(Tensor, method)(tensor, *dim)


@never_a_root_frame
def _grad(tensor: Tensor) -> Tensor | None:
    with torch._C.DisableTorchFunction():
        return tensor.grad


def _leads_to_instance(codegen: PyCodegen, source: Source) -> bool:
    state = existing_state(codegen.tx.output)
    while state is not None and isinstance(source, AttrSource) and source.member == "_base":
        source = source.base
    return state is not None and source in state.input_sources


def load_size(original: Callable[..., None], source: TensorPropertySource, codegen: PyCodegen) -> None:
    """A symbolic size is passed to the graph as `x.size(i)`, which would fire `__torch_function__`."""
    if not _leads_to_instance(codegen, source.base):
        return original(source, codegen)
    dim = [] if source.idx is None else [const(source.idx)]
    return emit_call(codegen, measure, source.base, const(source.prop.name.lower()), *dim)


def load_attribute(original: Callable[..., None], source: AttrSource, codegen: PyCodegen) -> None:
    if source.member == "grad" and _leads_to_instance(codegen, source.base):
        return emit_call(codegen, _grad, source.base)
    return original(source, codegen)


def call_backend(original: Compiled, output: OutputGraph, graph: GraphModule, *args: Any, **kwargs: Any) -> Compiled:
    """A plain alias doubles a weight's cost per call, so we make one only where turning dispatch off is not enough."""
    state = existing_state(output)
    if state is None:
        return original(output, graph, *args, **kwargs)
    if "specialization" in graph.meta:
        return _call_backend_late(original, output, graph, *args, **kwargs)
    examples = [argument.example for argument in output.graphargs]
    classes = {i: state.stand_ins[id(value)][1] for i, value in enumerate(examples) if id(value) in state.stand_ins}
    unused = _MOVES - _names_called(graph)
    overriding = {cls for cls in set(classes.values()) if overridden_names(cls) - unused}
    noticed = {cls for cls in set(classes.values()) if cls in overriding or not _is_inert_parameter(cls)}
    if not noticed:
        return original(output, graph, *args, **kwargs)
    others = [value for i, value in enumerate(examples) if i not in classes]
    alias_needs_history = not torch.is_grad_enabled() and _records_history(graph)
    can_run_quietly = noticed != overriding and not any(map(callable, others)) and _runs_alike_without_dispatch(graph)
    compiled = original(output, graph, *args, **kwargs)
    if has_inlined_modes(output):
        compiled = _within(modes_suspended, compiled)

    def hiding(hidden: set[type]) -> Compiled:
        strip: Compiled = functools.partial(_strip, [i for i, cls in classes.items() if cls in hidden])
        if alias_needs_history:
            strip = _within(torch.enable_grad, strip)
        return lambda *inputs: compiled(*strip(inputs))

    if not can_run_quietly:
        return hiding(noticed)
    quiet = _within(torch._C.DisableTorchFunctionSubclass, hiding(overriding) if overriding else compiled)
    # On its first call, AOTAutograd may check the operations under a mode that rejects classes it does not know.
    return _first_then(hiding(noticed), quiet)


def _call_backend_late(
    original: Compiled, output: OutputGraph, graph: GraphModule, example_inputs: list[object]
) -> Compiled:
    """For `mark_dynamic(specialize_on=...)` the graph is compiled again during a call, with that call's inputs."""
    places = [i for i, value in enumerate(example_inputs) if is_traced_class(type(value))]
    strip = _within(torch.enable_grad, functools.partial(_strip, places))
    compiled = original(output, graph, strip(example_inputs))
    return lambda *inputs: compiled(*strip(inputs))


def _is_inert_parameter(cls: type) -> bool:
    return issubclass(cls, torch.nn.Parameter) and find_in_mro(cls, "__torch_function__") is NO_DISPATCH


def _all_nodes(graph: GraphModule) -> Iterator[Node]:
    parts: Iterator[Any] = graph.modules()
    return (node for part in parts if hasattr(part, "graph") for node in part.graph.nodes)


def _records_history(graph: GraphModule) -> bool:
    """Whether a backward pass may follow."""
    computed = (node for node in _all_nodes(graph) if node.op != "placeholder")
    return any(has_history(tensor) for node in computed for tensor in tensors_of(node))


def _names_called(graph: GraphModule) -> set[str]:
    """The methods that the graph, its subgraphs and its Python functions call."""
    targets = [node.target for node in _all_nodes(graph)]
    functions = {target for target in targets if isinstance(target, types.FunctionType)}
    return {target for target in targets if isinstance(target, str)}.union(*map(names_used, functions))


def _runs_alike_without_dispatch(graph: GraphModule) -> bool:
    """Whether only torch's own code meets the inputs, and no backward pass will meet them after the call."""
    for node in graph.graph.nodes:
        if node.op in ("call_module", "get_attr") or (node.op == "call_function" and not _is_built_in(node.target)):
            return False
        if any(type(tensor) is not FakeTensor for tensor in tensors_of(node)):
            return False
    return not _records_history(graph)


def _is_built_in(target: object) -> bool:
    if isinstance(target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return str(target).startswith("aten.")
    if isinstance(target, types.FunctionType):
        return is_torch_code(target) and target.__closure__ is None
    return isinstance(target, types.BuiltinFunctionType) and (is_from_torch(target) or target.__module__ == "_operator")


def _first_then(first: Compiled, later: Compiled) -> Compiled:
    current = first

    def run(*inputs: object) -> object:
        nonlocal current
        result = current(*inputs)
        current = later
        return result

    return run


def _strip(places: list[int], inputs: Sequence[Tensor]) -> list[Tensor]:
    plain = list(inputs)
    for place in places:
        plain[place] = _as_subclass(plain[place], Tensor)
    return plain


def _within(context: Callable[[], Any], function: Compiled) -> Compiled:
    def run(*inputs: object) -> object:
        with context():
            return function(*inputs)

    return run


def merge_overlapping_inputs(
    original: Compiled, wrapper: Any, compiled: Compiled, *args: object, **kwargs: object
) -> object:
    """AOTAutograd replaces inputs that overlap by their `_base`, which may be the instance again."""

    @functools.wraps(compiled)
    def run(inputs: list[Tensor]) -> object:
        inputs[:] = [_as_subclass(value, Tensor) if is_traced_class(type(value)) else value for value in inputs]
        return compiled(inputs)

    return original(wrapper, run if wrapper.needs_post_compile else compiled, *args, **kwargs)
