"""Custom operators, whose Python kernels eager gives the very object, with its class and its attributes."""

from __future__ import annotations

import dis
import functools
import sys
import types
from collections.abc import Iterable
from typing import Any

import torch
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import TensorVariable
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._pytree import tree_leaves

from dynamo_subclass_fix.torch_api.autograd import DETACHES_FROZEN_INPUTS
from dynamo_subclass_fix.torch_api.bytecode import variable_loaded_by
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import proved_wrong
from dynamo_subclass_fix.torch_api.introspection import stored_attributes
from dynamo_subclass_fix.torch_api.memory import written_memory
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.sources import chain_of, is_in_frame, value_in
from dynamo_subclass_fix.torch_api.tensors import has_history, memory_of, storages_of, tensors_of, times_written
from dynamo_subclass_fix.torch_api.trackers import Arguments, Translator, dict_items, is_a, pending_writes
from dynamo_subclass_fix.tracing.boundary.aliases import MOVES, is_noticed
from dynamo_subclass_fix.tracing.boundary.sharing import written_inputs
from dynamo_subclass_fix.tracing.boundary.written_views import real_input
from dynamo_subclass_fix.tracing.classes import overridden_names
from dynamo_subclass_fix.tracing.dispatch.data import is_written_through_data
from dynamo_subclass_fix.tracing.mentions import IDENTITY, functions_among, mentions_of, names_of_class
from dynamo_subclass_fix.tracing.python import storage
from dynamo_subclass_fix.tracing.python.objects import is_changed
from dynamo_subclass_fix.tracing.state import IS_FOR_EXPORT, state_of
from dynamo_subclass_fix.tracing.trackers import Instance, fake_of, is_input, leaves


def name_of(operator: OpOverload | OpOverloadPacket) -> str:
    return operator._qualified_op_name if isinstance(operator, OpOverloadPacket) else operator.name()


def note_operands(tx: Translator, operator: OpOverload | OpOverloadPacket, instances: list[Instance]) -> None:
    """An input reaches the kernel as itself or in its likeness. What the traced code did to an object does not."""
    name = name_of(operator)
    if name.startswith(("aten::", "prims::")):
        return
    kernels = kernels_of(name)
    names = None if kernels is None else mentions_of(tx.output, kernels)
    for instance in instances:
        # AOTAutograd turns a write into a new tensor, so from then on an operator is given a copy.
        is_copied = (
            IS_FOR_EXPORT.get() or _is_mutating(operator) or _is_written(tx, instance) or _is_traced_through(name)
        )
        # It also copies an input that requires grad and is written later, before anything else.
        is_copied = is_copied or (
            fake_of(instance).requires_grad
            and proved_wrong(tx, (note_operands, instance.source), functools.partial(_is_written_at_all, tx, instance))
        )
        if _would_miss(tx, instance, name, names, is_copied) or _runs_apart(tx, instance, name, names):
            happened = f"`{name}` would be given only the values of a {instance.class_type.__name__}"
            break_graph(Cause.OPERATOR_SEES_OBJECT, happened)


def note_plain_operands(tx: Translator, operator: OpOverload | OpOverloadPacket, operands: Arguments) -> None:
    """For a graph beside an instance. A plain tensor's attributes miss the kernel for the same reasons."""
    if (kernels := kernels_of(name := name_of(operator))) is None:
        return
    for cls, attribute in state_of(tx.output).class_writes:
        if attribute in mentions_of(tx.output, kernels):
            happened = f"`{name}` would not see that the compiled code has set {cls.__name__}.{attribute}"
            break_graph(Cause.OPERATOR_SEES_OBJECT, happened)
    for tensor in (each.realize() for each in leaves(operands) if type(each.realize()) is TensorVariable):
        missed = set(pending_writes(tx, tensor))
        is_given = tensor.source is not None and is_in_frame(tensor.source)
        if is_given and (_is_mutating(operator) or times_written(tensor.as_proxy().node)):
            missed.update(getattr(value_in(tx, tensor.source), "__dict__", ()))
        if missed and not missed.isdisjoint(mentions_of(tx.output, kernels)):
            break_graph(Cause.OPERATOR_SEES_OBJECT, f"`{name}` would be given a tensor without its attributes")


def _is_mutating(operator: OpOverload | OpOverloadPacket) -> bool:
    schemas = operator._schemas.values() if isinstance(operator, OpOverloadPacket) else [operator._schema]
    return any(schema.is_mutable for schema in schemas)


def _is_written(tx: Translator, instance: Instance) -> bool:
    """Whether the graph has so far written to an input's memory."""
    node = instance.as_proxy().node
    if (count := times_written(node)) is None:  # An inference tensor counts none.
        return _is_written_at_all(tx, instance)
    return is_input(instance) and (bool(count) or is_written_through_data(tx.output, node))


def _is_written_at_all(tx: Translator, instance: Instance) -> bool:
    return is_input(instance) and instance.as_proxy().node in written_inputs(tx.output)


def _would_miss(tx: Translator, instance: Instance, operator: str, names: set[str] | None, is_copied: bool) -> bool:
    """Whether a kernel that uses these names could tell what it is given from the instance."""
    written = {*instance.entries, *instance.fields}
    if instance.namespace is not None and (instance.real is None or is_changed(tx, instance.namespace)):
        written.update(key.as_python_constant() for key, _ in dict_items(instance.namespace))
    real, state = instance.real, state_of(tx.output)
    if real is not None and not (written or is_copied or id(real) in state.reassigned):
        state.given_to_operators.add(id(real))
        return not {"type", IDENTITY}.isdisjoint(names or ()) and _is_passed_as_an_alias(tx, instance, real)
    held = [] if real is None else list(storage.real_entries(real))
    if names is None:
        return bool(written or held) and not _is_written_in_cpp(operator)
    return not names.isdisjoint((*written, *held, IDENTITY, *names_of_class(instance.class_type)))


def _is_passed_as_an_alias(tx: Translator, instance: Instance, real: torch.Tensor) -> bool:
    def is_so_by_the_end() -> bool:
        is_detached = DETACHES_FROZEN_INPUTS and any(map(has_history, tensors_of(*tx.output.root_tracer.graph.nodes)))
        return is_detached or id(real) in state_of(tx.output).reassigned

    is_so = is_noticed(real) or bool(overridden_names(instance.class_type) - MOVES)
    return is_so or proved_wrong(tx, (_is_passed_as_an_alias, instance.source), is_so_by_the_end)


def _runs_apart(tx: Translator, instance: Instance, operator: str, names: set[str] | None) -> bool:
    """Whether the operator's code and the graph would miss each other's work on what the instance holds."""
    held = set() if instance.real is None else set(storage.real_entries(instance.real))
    if (definition := _definition_of(operator)) is not None:
        # These run while compiling, on plain fakes.
        traced = functions_among([definition._setup_context_fn, definition._backward_fn])
        if torch.is_grad_enabled() and not mentions_of(tx.output, traced).isdisjoint(
            (*held, *names_of_class(instance.class_type))
        ):
            return True
        if any(_sets_an_attribute(kernel, held) for kernel in kernels_of(operator) or () if kernel not in traced):
            return True
    read = held if names is None else held & names
    if not read or (names is None and _is_written_in_cpp(operator)):
        return False
    places = {AttrSource(instance.source, name) for name in read if name.isidentifier()}
    values = [value for name, value in storage.real_entries(instance.real).items() if name in read]

    def is_changed_by_the_end() -> bool:
        return _is_any_changed(tx, places) or _is_changed_by_another_name(tx, values)

    return proved_wrong(tx, (_runs_apart, instance.source), is_changed_by_the_end)


def _is_changed_by_another_name(tx: Translator, values: list[object]) -> bool:
    """As is a module's buffer that its weight holds too."""
    parts = tree_leaves([values, [stored_attributes(each) for each in values if not isinstance(each, torch.Tensor)]])
    known = (tx.output.side_effects.id_to_variable.get(id(each)) for each in (*values, *parts))
    if any(each is not None and not is_a(each, TensorVariable) and is_changed(tx, each) for each in known):
        return True
    graph = tx.output.root_tracer.graph
    memory = written_memory(graph)
    built_in = (node for node in graph.nodes if node.op == "get_attr" and memory_of(node) & memory)
    held = (tx.output.nn_modules.get(str(node.target)) for node in built_in)
    written = [*(real_input(tx.output, node) for node in written_inputs(tx.output)), *held]
    return bool(_storages_among(parts) & _storages_among(written))


def _storages_among(values: Iterable[object]) -> set[int]:
    with torch._C.DisableTorchFunction():
        return set().union(*(storages_of(each) for each in values if isinstance(each, torch.Tensor)))


def _sets_an_attribute(kernel: types.FunctionType, held: set[str]) -> bool:
    """Any of an argument, or one of these on whatever object."""
    code, steps = kernel.__code__, list(dis.get_instructions(kernel))
    stores = ((owner, step) for owner, step in zip(steps, steps[1:]) if step.opname == "STORE_ATTR")
    return any(
        step.argval in held or variable_loaded_by(owner) in code.co_varnames[: code.co_argcount]
        for owner, step in stores
    )


def _is_any_changed(tx: Translator, places: set[AttrSource]) -> bool:
    """Whether the graph writes to a tensor or an object that lies at or under one of these."""
    sources = [node.meta["grapharg"].source for node in written_inputs(tx.output)]
    sources += [tracker.source for tracker in tx.output.side_effects.id_to_variable.values() if is_changed(tx, tracker)]
    return any(not places.isdisjoint(chain_of(source)) for source in sources)


def _definition_of(name: str) -> Any:
    return sys.modules["torch._library.custom_ops"].OPDEFS.get(name.partition(".")[0])


def kernels_of(name: str) -> list[types.FunctionType] | None:
    """None unless it was made by `torch.library.custom_op`, as torch shows no other operator's kernels."""
    if (definition := _definition_of(name)) is None:
        return None
    functions = [definition._init_fn, definition._setup_context_fn, definition._backward_fn]
    functions += [
        cell.cell_contents for kernel in definition._backend_fns.values() for cell in kernel.__closure__ or ()
    ]
    return functions_among(functions)


def _is_traced_through(name: str) -> bool:
    """The compiler runs a composite kernel while it compiles, on fakes."""
    return "CompositeImplicitAutograd" in torch._C._dispatch_dump(name)


def _is_written_in_cpp(name: str) -> bool:
    registrations = [line for line in torch._C._dispatch_dump(name).splitlines() if "registered at" in line]
    return all(any(suffix in line for suffix in (".cpp:", ".cc:", ".cu:", ".h:")) for line in registrations)
