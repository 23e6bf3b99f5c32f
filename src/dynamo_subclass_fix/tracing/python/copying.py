"""`copy.copy` and `copy.deepcopy`, with which overrides pass metadata on. Dynamo skips the `copy` module."""

from __future__ import annotations

import enum
from typing import NoReturn

import torch
from torch._dynamo.variables import TensorVariable, VariableTracker

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.guards import guard_type, guard_with
from dynamo_subclass_fix.torch_api.introspection import DYNAMO_MARKS
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.tensors import storages_of, tensors_of
from dynamo_subclass_fix.torch_api.trackers import (
    Arguments,
    Translator,
    call_builtin,
    is_a,
    is_unrealised,
    new_list,
    new_object,
    new_tuple,
    pending_writes,
    unpack,
    unrealised_value,
)
from dynamo_subclass_fix.tracing.boundary.inference import (
    guard_inference_mode,
    is_in_inference_mode,
    switches_inference_mode,
)
from dynamo_subclass_fix.tracing.boundary.written_views import real_input
from dynamo_subclass_fix.tracing.classes import DEFAULT_DISPATCH, MISSING, find_in_mro
from dynamo_subclass_fix.tracing.dispatch.data import note_data_read
from dynamo_subclass_fix.tracing.dispatch.plain import graph_call
from dynamo_subclass_fix.tracing.python import storage
from dynamo_subclass_fix.tracing.python.class_lookup import is_overridden
from dynamo_subclass_fix.tracing.python.construction import adopt
from dynamo_subclass_fix.tracing.python.objects import is_ordinary_object, traced_attributes
from dynamo_subclass_fix.tracing.trackers import Instance, fake_of

_LITERALS = (type(None), bool, int, float, complex, str, bytes)
_IMMUTABLE = (*_LITERALS, range, type, enum.Enum, torch.dtype, torch.device, torch.Size)
_PICKLING = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__getnewargs__", "__slots__", "__new__")


class _Copier:
    def __init__(self, tx: Translator, deep: bool) -> None:
        self.tx, self.deep = tx, deep
        self.storages: set[int] = set()
        self.copies: dict[int, tuple[VariableTracker, VariableTracker]] = {}

    def copy(self, original: VariableTracker) -> VariableTracker:
        if is_unrealised(original) and isinstance(unrealised_value(original), _IMMUTABLE):
            guard_type(original.source)  # but not its value, which would recompile for each name or number
            return original
        original = original.realize()
        if id(original) not in self.copies:
            self._remember(original, self._copy(original, original.python_type()))
        return self.copies[id(original)][1]

    def _remember(self, original: VariableTracker, copy: VariableTracker) -> VariableTracker:
        self.copies[id(original)] = (original, copy)
        return copy

    def _part(self, part: VariableTracker) -> VariableTracker:
        return self.copy(part) if self.deep else part

    def _copy(self, original: VariableTracker, kind: type) -> VariableTracker:
        tx = self.tx
        if issubclass(kind, _IMMUTABLE) or (
            kind in (tuple, frozenset) and (not self.deep or original.is_python_constant())
        ):
            return original
        if kind is tuple:
            return new_tuple(map(self.copy, unpack(tx, original)))
        if kind is set:
            return call_builtin(tx, set, new_tuple(map(self._part, unpack(tx, original))))
        if kind is list:
            copy = self._remember(original, new_list(tx, []))
            copy.call_method(tx, "extend", [new_tuple(map(self._part, unpack(tx, original)))], {})
            return copy
        if kind is dict:
            copy = self._remember(original, call_builtin(tx, dict))
            for key, value in self._items(original):
                copy.call_method(tx, "__setitem__", [key, self._part(value)], {})
            return copy
        if not self.deep and find_in_mro(kind, "__copy__") is not MISSING:
            return original.call_method(tx, "__copy__", [], {})
        if self.deep and not self.copies and is_a(original, Instance) and is_overridden(tx, kind, "__deepcopy__"):
            return original.call_method(tx, "__deepcopy__", [call_builtin(tx, dict)], {})
        if is_a(original, TensorVariable):
            return self._copy_tensor(original, kind)
        if not (is_ordinary_object(original) and _inherits(kind, object)):
            _refuse(kind)
        copy = self._remember(original, new_object(tx, kind))
        for name, value in traced_attributes(tx, original).items():
            tx.output.side_effects.store_attr(copy, name, self._part(value))
        return copy

    def _items(self, mapping: VariableTracker) -> list[Arguments]:
        return [unpack(self.tx, pair) for pair in unpack(self.tx, mapping.call_method(self.tx, "items", [], {}))]

    def _copy_tensor(self, original: VariableTracker, kind: type) -> VariableTracker:
        is_shallow_instance = is_a(original, Instance) and not self.deep  # eager deep-copies few subclasses
        is_ordinary = _inherits(kind, torch.Tensor) and find_in_mro(kind, "__torch_function__") is DEFAULT_DISPATCH
        if not is_ordinary or fake_of(original).requires_grad or not (kind is torch.Tensor or is_shallow_instance):
            _refuse(kind)
        if not is_a(original, Instance) and not self._is_only_values(original):
            _refuse(kind)
        # Eager's copy is an inference tensor if it is made in that mode, and a view is one if its base is.
        if not self.deep and _may_differ_in_inference(self.tx, original):
            _refuse(kind)
        values = graph_call(self.tx, torch.clone if self.deep else torch.detach, original)
        if not self.deep:
            values.as_proxy().node.meta["example_value"] = fake_of(values).data  # It counts its own writes.
            note_data_read(self.tx, original, values)
        copy = self._remember(original, adopt(self.tx, values, kind, is_detached=True))
        if is_a(original, Instance) and is_a(copy, Instance):
            for key, value in self._items(storage.namespace_of(self.tx, original)):
                storage.write_entry(self.tx, copy, key.as_python_constant(), self._part(value))
        return copy

    def _is_only_values(self, tensor: VariableTracker) -> bool:
        """Eager also copies attributes, the gradient, and the whole of a storage that several tensors share."""
        fake = fake_of(tensor)
        if not torch._C._has_storage(fake) or torch._C._functorch.is_functorch_wrapped_tensor(fake):
            return False
        shared = fake.untyped_storage()._cdata
        if self.deep and (fake._is_view() or shared in self.storages):
            return False
        self.storages.add(shared)
        if tensor.source is not None:
            argument = tensor.as_proxy().node.meta.get("grapharg")
            if argument is None or not _is_bare(argument.example):
                return False
            guard_with(tensor.source, _is_bare, lambda place: f"{place} has no attribute, gradient or base")
        return not pending_writes(self.tx, tensor)


def _may_differ_in_inference(tx: Translator, original: VariableTracker) -> bool:
    graph, memory = tx.output.root_tracer.graph, storages_of(fake_of(original))
    guard_inference_mode(tx)
    inputs = (node for node in graph.nodes if node.op == "placeholder")
    given = [real_input(tx.output, node) for node in inputs if any(storages_of(f) & memory for f in tensors_of(node))]
    with torch._C.DisableTorchFunction():
        differs = any(torch.Tensor.is_inference(real) != is_in_inference_mode(tx.output) for real in given)
    return differs or switches_inference_mode(graph)


def _refuse(kind: type) -> NoReturn:
    break_graph(Cause.COPY, f"the `copy` module copies a {kind.__name__}")


def _is_bare(tensor: torch.Tensor) -> bool:
    return tensor._base is None and tensor.grad is None and all(name.startswith(DYNAMO_MARKS) for name in vars(tensor))


def _inherits(kind: type, base: type) -> bool:
    """Whether the class leaves copying as `base` does it."""
    return all(find_in_mro(kind, name) is find_in_mro(base, name) for name in (*_PICKLING, "__deepcopy__"))


def shallow_copy(tx: Translator, x: VariableTracker) -> VariableTracker:
    return _Copier(tx, deep=False).copy(x)


def deep_copy(tx: Translator, x: VariableTracker) -> VariableTracker:
    return _Copier(tx, deep=True).copy(x)
