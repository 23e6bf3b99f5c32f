"""Where an instance keeps its state: its `__dict__`, its slots and its `grad`."""

from __future__ import annotations

import types

import torch
from torch._dynamo.source import AttrSource, LocalSource
from torch._dynamo.variables import VariableTracker

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import proved_wrong
from dynamo_subclass_fix.torch_api.frames import is_within
from dynamo_subclass_fix.torch_api.guards import guard_instance_entry, guard_together, guard_with
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.sources import is_in_frame, value_in
from dynamo_subclass_fix.torch_api.trackers import Translator, build, const, lazy, new_dict
from dynamo_subclass_fix.tracing.backward.overrides import current_backward
from dynamo_subclass_fix.tracing.backward.packing import note_attribute_write
from dynamo_subclass_fix.tracing.boundary.journal import record_write, withdraw_write
from dynamo_subclass_fix.tracing.boundary.sharing import shares_its_dictionary
from dynamo_subclass_fix.tracing.classes import MISSING, find_in_mro, is_native
from dynamo_subclass_fix.tracing.python.class_lookup import is_descriptor, is_overridden
from dynamo_subclass_fix.tracing.state import existing_state, follows_an_instance, state_of
from dynamo_subclass_fix.tracing.trackers import Instance


def real_entries(real: object) -> dict[str, object]:
    return object.__getattribute__(real, "__dict__")


def read_entry(tx: Translator, instance: Instance, name: str) -> VariableTracker | None:
    if instance.namespace is None:
        if name in instance.entries or instance.real is None:
            return instance.entries.get(name)
        value = real_entries(instance.real).get(name, MISSING)
        if value is MISSING or (name.isidentifier() and not _getattr_may_run_code(tx, instance, name)):
            guard_instance_entry(instance.source, name, present=value is not MISSING)
            return None if value is MISSING else lazy(value, AttrSource(instance.source, name))
    namespace = namespace_of(tx, instance)
    if namespace.call_method(tx, "__contains__", [const(name)], {}).as_python_constant():
        return namespace.call_method(tx, "__getitem__", [const(name)], {})
    return None


def _getattr_may_run_code(tx: Translator, instance: Instance, name: str) -> bool:
    """Guards fetch the name from other objects too, where a `cached_property` would be computed."""
    member = find_in_mro(instance.class_type, name)
    is_computed = is_descriptor(type(member)) and not (is_native(member) or isinstance(member, types.FunctionType))
    return is_computed or _is_hooked(tx, instance)


def write_entry(tx: Translator, instance: Instance, name: str, value: VariableTracker | None) -> None:
    """None deletes the entry."""
    if instance.real is not None and proved_wrong(tx, write_entry, lambda: shares_its_dictionary(tx.output, instance)):
        break_graph(
            Cause.SHARED_DICT, f"`{name}` is set on a {instance.class_type.__name__} whose `__dict__` is shared"
        )
    if instance.real is not None:
        note_attribute_write(tx, instance, name)
    if instance.namespace is None:
        note_write(tx, instance, name, value)
        instance.entries[name] = value
    else:
        _write_item(tx, instance.namespace, name, value)


def refuse_write_to_shared_dict(tx: Translator, plain: VariableTracker) -> None:
    """An attribute is set on a plain tensor, which need not be an input of the graph."""

    def shares(tensor: object, *others: object) -> bool:
        tensors = (other for other in others if other is not tensor and issubclass(type(other), torch.Tensor))
        return any(real_entries(other) is real_entries(tensor) for other in tensors)

    def is_shared() -> bool:
        state = existing_state(tx.output)
        if state is None or plain.source is None or not is_in_frame(plain.source):
            return False
        real, others = value_in(tx, plain.source), {each.source: each.real for each in state.inputs.values()}
        # Plain arguments may have come to share one by way of an instance.
        given = tx.output.local_scope.items() if follows_an_instance(tx.output) else ()
        others.update({LocalSource(name): each for name, each in given if type(each) is torch.Tensor})
        if shares(real, *others.values()):
            return True
        if others:
            guard_together([plain.source, *others], lambda *given: not shares(*given), "the inputs share no __dict__")
        return False

    if proved_wrong(tx, refuse_write_to_shared_dict, is_shared):
        break_graph(Cause.SHARED_DICT, "an attribute is set on a plain tensor that shares a subclass's `__dict__`")


def _write_item(tx: Translator, namespace: VariableTracker, name: str, value: VariableTracker | None) -> None:
    if value is None:
        namespace.call_method(tx, "pop", [const(name), const(None)], {})
    else:
        namespace.call_method(tx, "__setitem__", [const(name), value], {})


def namespace_of(tx: Translator, instance: Instance) -> VariableTracker:
    """The `__dict__` as an ordinary traced dictionary. It guards on all the keys, so it is made only on demand."""
    if instance.namespace is None:
        if instance.real is None:
            instance.namespace = new_dict(tx, {k: v for k, v in instance.entries.items() if v is not None})
        else:
            if instance.real.__dict__ is not real_entries(instance.real):
                break_graph(Cause.HIDDEN_STATE, f"{instance.class_type.__name__} hides its __dict__")
            instance.namespace = build(tx, real_entries(instance.real), AttrSource(instance.source, "__dict__"))
            for name, value in instance.entries.items():
                withdraw_write(tx, instance.real, name)
                _write_item(tx, instance.namespace, name, value)
        instance.entries = {}
    return instance.namespace


def replace_namespace(tx: Translator, instance: Instance, namespace: VariableTracker) -> None:
    if instance.real is not None:
        note_attribute_write(tx, instance, "__dict__")
    note_write(tx, instance, "__dict__", namespace)
    instance.namespace, instance.entries = namespace, {}


def read_slot(tx: Translator, instance: Instance, slot: types.MemberDescriptorType) -> VariableTracker | None:
    name = slot.__name__
    if name in instance.fields or instance.real is None:
        return instance.fields.get(name)

    def content(real: object) -> object:
        try:
            return slot.__get__(real)
        except AttributeError:
            return MISSING

    value = content(instance.real)
    is_empty = value is MISSING
    guard_with(
        instance.source,
        lambda real: (content(real) is MISSING) == is_empty,
        lambda place: f"{place}.{name} is {'not ' * is_empty}set",
    )
    if not is_empty and _is_hooked(tx, instance) and getattr(instance.real, name) is not value:
        break_graph(Cause.HIDDEN_STATE, f"__getattribute__ changes the slot `{name}`")
    return None if is_empty else lazy(value, AttrSource(instance.source, name))


def note_gradient_use(tx: Translator, use: str) -> None:
    """Where Dynamo traces `backward()`, it keeps the gradients in its own record, apart from ours."""
    uses = state_of(tx.output).gradient_uses
    if uses - {use}:
        break_graph(Cause.GRAD_AND_BACKWARD, "one graph both calls backward() and uses a subclass's `grad`")
    uses.add(use)


def read_grad(tx: Translator, instance: Instance) -> VariableTracker:
    if instance.real is not None:
        if current_backward(tx.output) is not None:  # Autograd and optimisers change it at every step.
            break_graph(Cause.BACKWARD_READS_CHANGE, f"a backward reads `grad` of a {instance.class_type.__name__}")
        note_gradient_use(tx, "grad")
    if "grad" in instance.fields or instance.real is None:
        return instance.fields.get("grad") or const(None)
    if is_overridden(tx, instance.class_type, "grad"):
        break_graph(Cause.HIDDEN_STATE, f"{instance.class_type.__name__} overrides `grad`")
    with torch._C.DisableTorchFunctionSubclass():
        return build(tx, instance.real.grad, AttrSource(instance.source, "grad"))


def write_field(tx: Translator, instance: Instance, name: str, value: VariableTracker | None) -> None:
    note_write(tx, instance, name, value)
    instance.fields[name] = value


def note_write(tx: Translator, instance: Instance, name: str, value: VariableTracker | None) -> None:
    if instance.real is not None:
        record_write(tx, instance.real, instance, name, value)
    elif not is_within(instance.home, tx.output.current_tracer):  # A subgraph may run twice or never.
        happened = f"`{name}` is set on a {instance.class_type.__name__} inside checkpoint() or an autograd.Function"
        break_graph(Cause.WRITE_IN_SUBGRAPH, happened)


def _is_hooked(tx: Translator, instance: Instance) -> bool:
    return is_overridden(tx, instance.class_type, "__getattribute__")
