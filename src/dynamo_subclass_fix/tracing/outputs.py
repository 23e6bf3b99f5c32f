"""What happens around the graph at run time: instances go in as plain tensors, and new ones are made afterwards."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.source import AttrSource, Source
from torch._dynamo.variables.base import VariableTracker

from dynamo_subclass_fix.compat.codegen import emit_call, emit_pop, never_compiled
from dynamo_subclass_fix.compat.dispatch_state import has_inlined_modes, modes_suspended
from dynamo_subclass_fix.compat.trackers import const, is_a, new_tuple, pin
from dynamo_subclass_fix.tracing.classes import computes_like_tensor, is_traced_class
from dynamo_subclass_fix.tracing.journal import make_writes, write_entry
from dynamo_subclass_fix.tracing.state import existing_state, release_tensors
from dynamo_subclass_fix.tracing.trackers import Instance, fake_of

_as_subclass = Tensor.as_subclass


@never_compiled
def _rebuild(values: Tensor, cls: type, is_detached: bool, has_history: bool) -> Tensor:
    """The grad mode at the end of the graph need not be the one in which the program made the object."""
    with torch._C.DisableTorchFunction():
        if is_detached and not values.requires_grad:
            return Tensor._make_subclass(cls, values, False)
        was_enabled = torch.is_grad_enabled()
        torch._C._set_grad_enabled(has_history)
        try:
            # The backward of `view_as` makes a plain tensor of a gradient that has a class, as AOTAutograd needs.
            return _as_subclass(values.view_as(values) if values.requires_grad else values, cls)
        finally:
            torch._C._set_grad_enabled(was_enabled)


def _has_history(instance: Instance) -> bool:
    """A view that was made under `no_grad()` has none, although it may require grad. Any other view may gain one."""
    fake = fake_of(instance)
    if not (fake._is_view() and fake.requires_grad):
        return True
    return torch._C._autograd._get_creation_meta(fake).name != "NO_GRAD_MODE"


def generate(original: Callable[..., None], codegen: Any, value: Any, *args: Any, **kwargs: Any) -> None:
    """Make each new instance once, with its attributes. Torch would make one for each use, without them."""
    instance: Any = value.unwrap() if is_a(value, VariableTracker) else None
    if not is_a(instance, Instance) or instance.real is not None:
        return original(codegen, value, *args, **kwargs)
    if codegen.tempvars.get(instance) is None:
        facts = const(instance.is_detached), const(_has_history(instance))
        emit_call(codegen, _rebuild, instance.plain(), pin(codegen.tx, instance.class_type), *facts)
        codegen.add_cache(instance)
        state = {**instance.entries, **instance.fields}
        if instance.namespace is not None:
            state["__dict__"] = instance.namespace
        if writes := [write_entry(instance, name, item) for name, item in state.items() if item is not None]:
            emit_call(codegen, make_writes, new_tuple(writes))
            emit_pop(codegen)
    codegen.extend_output([codegen.create_load(codegen.tempvars[instance])])
    return None


@never_compiled
def _measure(tensor: Tensor, method: str, *dim: int) -> Any:
    with torch._C.DisableTorchFunction():
        return getattr(Tensor, method)(tensor, *dim)


@never_compiled
def _grad(tensor: Tensor) -> Any:
    with torch._C.DisableTorchFunction():
        return tensor.grad


def _leads_to_instance(codegen: Any, source: Source) -> bool:
    state = existing_state(codegen.tx.output)
    while state is not None and isinstance(source, AttrSource) and source.member == "_base":
        source = source.base
    return state is not None and source in state.input_sources


def load_size(original: Callable[..., None], source: Any, codegen: Any) -> None:
    """A symbolic size is passed to the graph as `x.size(i)`, which would fire `__torch_function__`."""
    if not _leads_to_instance(codegen, source.base):
        return original(source, codegen)
    dim = [] if source.idx is None else [const(source.idx)]
    return emit_call(codegen, _measure, source.base, const(source.prop.name.lower()), *dim)


def load_attribute(original: Callable[..., None], source: Any, codegen: Any) -> None:
    if source.member == "grad" and _leads_to_instance(codegen, source.base):
        return emit_call(codegen, _grad, source.base)
    return original(source, codegen)


def call_backend(
    original: Callable[..., Any], output: Any, graph: torch.fx.GraphModule, *args: Any, **kwargs: Any
) -> Any:
    """The overrides are in the graph already. Given the real objects, its operations would fire them again."""
    state = existing_state(output)
    if state is None:
        return original(output, graph, *args, **kwargs)
    examples = [argument.example for argument in output.graphargs]
    hidden = {i: state.stand_ins[id(example)] for i, example in enumerate(examples) if id(example) in state.stand_ins}
    places = [i for i, (_, cls) in hidden.items() if not _passes_as_it_is(cls)]
    compiled = original(output, graph, *args, **kwargs)
    if not places:
        return compiled
    strip: Callable[..., Any] = functools.partial(_strip, places)
    if any(hidden[i][0].requires_grad for i in places) and _enables_grad(graph):
        strip = _within(torch.enable_grad, strip)
    if has_inlined_modes(output):
        compiled = _within(modes_suspended, compiled)
    return lambda *inputs: compiled(*strip(inputs))


def _passes_as_it_is(cls: type) -> bool:
    """Making the alias costs a microsecond a weight. AOTAutograd takes a parameter of any class, but no other."""
    return issubclass(cls, torch.nn.Parameter) and computes_like_tensor(cls)


def _strip(places: list[int], inputs: tuple[Any, ...]) -> list[Any]:
    plain = list(inputs)
    for place in places:
        plain[place] = _as_subclass(plain[place], Tensor)
    return plain


def _within(context: Callable[[], Any], function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        with context():
            return function(*inputs)

    return run


def _enables_grad(graph: torch.fx.GraphModule) -> bool:
    return any(node.target is torch._C._set_grad_enabled and node.args == (True,) for node in graph.graph.nodes)


def merge_overlapping_inputs(
    original: Callable[..., Any], wrapper: Any, compiled: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """AOTAutograd replaces inputs that overlap by their `_base`, which may be the instance again."""

    @functools.wraps(compiled)
    def run(inputs: list[Any]) -> Any:
        inputs[:] = [_as_subclass(value, Tensor) if is_traced_class(type(value)) else value for value in inputs]
        return compiled(inputs)

    return original(wrapper, run if wrapper.needs_post_compile else compiled, *args, **kwargs)


def clean_up(original: Callable[..., None], output: Any) -> None:
    """Our state refers to the user's tensors, and Dynamo's graph object lives until the next collection."""
    release_tensors(output)
    original(output)
