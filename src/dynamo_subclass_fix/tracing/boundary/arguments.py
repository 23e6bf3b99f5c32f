"""Passing instances to the compiled graph. Their overrides are in it already, and must not fire again."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import AttrSource, Source, TensorPropertySource
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule

from dynamo_subclass_fix.torch_api.autograd import DETACHES_FROZEN_INPUTS, compile_finding_functions, nodes_within
from dynamo_subclass_fix.torch_api.bytecode import emit_call
from dynamo_subclass_fix.torch_api.compilation import Compiled
from dynamo_subclass_fix.torch_api.dispatch_state import has_inlined_modes, modes_suspended
from dynamo_subclass_fix.torch_api.frames import never_a_root_frame
from dynamo_subclass_fix.torch_api.tensors import has_history, tensors_of
from dynamo_subclass_fix.torch_api.trackers import const
from dynamo_subclass_fix.tracing.backward.autocast import compile_for_any_autocast
from dynamo_subclass_fix.tracing.backward.gradients import has_traced_a_backward, take_instances_as_gradients
from dynamo_subclass_fix.tracing.backward.keeping import Keeping, call_with_following
from dynamo_subclass_fix.tracing.backward.partitioning import save_as_eager_does
from dynamo_subclass_fix.tracing.backward.saved import SavedTensors
from dynamo_subclass_fix.tracing.boundary.aliases import MOVES, Aliases, inputs_behind_operands, is_noticed
from dynamo_subclass_fix.tracing.boundary.cached_casts import share_cached_casts
from dynamo_subclass_fix.tracing.boundary.inference import (
    inference_results,
    replace_with_no_grad,
    with_inference_results,
)
from dynamo_subclass_fix.tracing.boundary.linear_algebra import keep_checks
from dynamo_subclass_fix.tracing.boundary.old_releases import (
    keep_retained_pass_off_the_disk,
    keeping_results_apart,
    take_out_written_inputs,
)
from dynamo_subclass_fix.tracing.boundary.results import copied_results, repeated_results, with_copies, with_repeats
from dynamo_subclass_fix.tracing.boundary.sharing import overlapping_to_detach, written_inputs
from dynamo_subclass_fix.tracing.boundary.untrained_views import remake_untrained_views
from dynamo_subclass_fix.tracing.boundary.unused import inputs_without_a_gradient, with_detached
from dynamo_subclass_fix.tracing.boundary.versions import eagers_counts, with_versions
from dynamo_subclass_fix.tracing.boundary.views import take_views_afterwards
from dynamo_subclass_fix.tracing.classes import (
    is_from_torch,
    is_torch_code,
    is_traced_class,
    is_view_of_an_instance,
    overridden_names,
)
from dynamo_subclass_fix.tracing.mentions import names_used
from dynamo_subclass_fix.tracing.state import existing_state, follows_an_instance, is_under_an_instance, state_of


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
    def compile() -> tuple[Compiled, list[type]]:
        compiled, functions = compile_finding_functions(lambda: original(output, graph, *args, **kwargs))
        for function in functions:  # The gradient of any result may be an instance.
            take_instances_as_gradients(function, has_own_backward=has_traced_a_backward(output))
        return compiled, functions

    if existing_state(output) is None and not follows_an_instance(output):
        return compile()[0]
    if "specialization" in graph.meta:
        return _call_backend_late(original, output, graph, *args, **kwargs)
    # A backend may edit the graph, so all is read from it first.
    counts, made_in_inference, repeats = (
        eagers_counts(output),
        inference_results(graph.graph),
        repeated_results(graph.graph),
    )
    copies, with_casts = copied_results(graph.graph), share_cached_casts(graph.graph)
    replace_with_no_grad(graph)
    keep_checks(graph)
    with_untrained_views, with_views = remake_untrained_views(graph), take_views_afterwards(graph)
    compiled = with_untrained_views(with_views(with_versions(counts, _compile_for(output, graph, compile))))
    return with_casts(with_repeats(repeats, with_inference_results(made_in_inference, with_copies(copies, compiled))))


def attach_assumptions(original: Compiled, output: OutputGraph, *args: Any, **kwargs: Any) -> Compiled:
    """Each patch that calls `assume` wraps `call_user_compiler` with this, and the innermost does the work."""
    run, state = original(output, *args, **kwargs), existing_state(output)
    if state is None or not state.assumptions.is_needed:
        return run
    assumptions, state.assumptions.is_needed = state.assumptions, False

    def run_and_attach(*inputs: object) -> object:
        results = run(*inputs)
        assumptions.attach(results)
        return results

    return run_and_attach


def _compile_for(
    output: OutputGraph, graph: GraphModule, compile: Callable[[], tuple[Compiled, list[type]]]
) -> Compiled:
    """A plain alias doubles a weight's cost per call, so we make one only where turning dispatch off is not enough."""
    state, examples = state_of(output), [argument.example for argument in output.graphargs]
    reals = {at: state.stand_ins[id(value)][1] for at, value in enumerate(examples) if id(value) in state.stand_ins}
    unused = MOVES - _names_called(graph)
    overriding = {cls for cls in set(map(type, reals.values())) if overridden_names(cls) - unused}
    # Backward must not read the data that is assigned after the graph, so it may not keep such an object.
    reassigned = {place for place, real in reals.items() if id(real) in state.reassigned}
    always = reassigned | {place for place, real in reals.items() if type(real) in overriding}
    noticed = always | {place for place, real in reals.items() if is_noticed(real)}
    has_backward = _records_history(graph)
    operands = {place for place, real in reals.items() if id(real) in state.given_to_operators}
    if has_backward and DETACHES_FROZEN_INPUTS:
        noticed |= operands
    behind = inputs_behind_operands(graph.graph)
    nodes = [node for node in graph.graph.nodes if node.op == "placeholder"]
    noticed |= {place for place in reals if nodes[place] in behind} - operands  # With both, nothing is compiled.
    likenesses = noticed & operands
    detached = overlapping_to_detach(output, examples)
    targets = written_inputs(output)
    written = {place for place in reals if has_backward and nodes[place] in targets}
    needs_grad_mode = has_backward and not torch.is_grad_enabled()
    keeping = Keeping(output, graph.graph, reals, likenesses, reassigned) if has_backward else None
    has_callables = any(callable(value) for place, value in enumerate(examples) if place not in reals)
    is_torchs_alone = noticed != always and not has_callables and _has_only_torchs_code(graph)
    # The backend examines the base of each view, which may be an instance.
    is_quiet = any(map(is_view_of_an_instance, examples)) and _holds_only_plain_tensors(graph)
    gradientless = inputs_without_a_gradient(graph.graph) if has_backward else []
    if has_backward:
        held = (place for place, each in enumerate(output.graphargs) if is_under_an_instance(output, each.source))
        save_as_eager_does(graph, {*reals, *held}, SavedTensors.of(output))
        compile = functools.partial(compile_for_any_autocast, output, graph.graph, compile)
        compile = _within(functools.partial(keeping_results_apart, graph.graph), compile)
    with_written_inputs = take_out_written_inputs(graph, targets)
    compiled, functions = (_within(torch._C.DisableTorchFunctionSubclass, compile) if is_quiet else compile)()
    is_uncompiled = getattr(compiled, "__self__", compiled) is graph
    compiled = with_written_inputs(compiled)
    for function in functions:
        keep_retained_pass_off_the_disk(function)
    if functions:
        compiled = with_detached([place for place in gradientless if place not in operands], compiled)
    if noticed and has_inlined_modes(output):
        compiled = _within(modes_suspended, compiled)

    def hiding(places: set[int]) -> Compiled:
        aliases = Aliases(places, likenesses, detached, written, needs_grad_mode)
        if has_backward and not functions and (following := places - reassigned):
            return functools.partial(call_with_following, aliases, following, compiled)
        return functools.partial(aliases.call, compiled) if places else compiled

    # A compiled backward pass would meet the instances with dispatch on again. Autograd's own runs no Python.
    if not is_torchs_alone or (has_backward and not is_uncompiled):
        return keeping.around(hiding(noticed), functions) if keeping and functions else hiding(noticed)
    quiet = _within(torch._C.DisableTorchFunctionSubclass, hiding(always))
    # On its first call, AOTAutograd may check the operations under a mode that rejects classes it does not know.
    return quiet if is_uncompiled else _first_then(hiding(noticed), quiet)


def _call_backend_late(
    original: Compiled, output: OutputGraph, graph: GraphModule, example_inputs: list[Tensor]
) -> Compiled:
    """For `mark_dynamic(specialize_on=...)` the graph is compiled again during a call, with that call's inputs."""
    places = {place for place, value in enumerate(example_inputs) if is_traced_class(type(value))}
    aliases = Aliases(places)
    return functools.partial(aliases.call, original(output, graph, aliases.of(example_inputs)))


def _records_history(graph: GraphModule) -> bool:
    """Whether a backward pass may follow."""
    computed = (node for node in nodes_within(graph.graph) if node.op != "placeholder")
    return any(has_history(tensor) for node in computed for tensor in tensors_of(node))


def _names_called(graph: GraphModule) -> set[str]:
    """The methods that the graph, its subgraphs and its Python functions call."""
    targets = [node.target for node in nodes_within(graph.graph)]
    functions = {target for target in targets if isinstance(target, types.FunctionType)}
    return {target for target in targets if isinstance(target, str)}.union(*map(names_used, functions))


def _has_only_torchs_code(graph: GraphModule) -> bool:
    """Whether nothing in the graph could tell that dispatch is turned off."""
    for node in graph.graph.nodes:
        if node.op in ("call_module", "get_attr") or (node.op == "call_function" and not _is_built_in(node.target)):
            return False
    return _holds_only_plain_tensors(graph)


def _holds_only_plain_tensors(graph: GraphModule) -> bool:
    return all(type(tensor) is FakeTensor for tensor in tensors_of(*graph.graph.nodes))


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
        inputs[:] = [Tensor.as_subclass(value, Tensor) if is_traced_class(type(value)) else value for value in inputs]
        return compiled(inputs)

    return original(wrapper, run if wrapper.needs_post_compile else compiled, *args, **kwargs)
