"""Our variable trackers. They hold data; `tracker_hooks` gives them their behaviour."""

from __future__ import annotations

import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.torch_function import TensorWithTFOverrideVariable

from dynamo_subclass_fix.compat.basics import Translator
from dynamo_subclass_fix.compat.codegen import emit_call
from dynamo_subclass_fix.compat.frames import never_a_root_frame
from dynamo_subclass_fix.compat.trackers import (
    MUTATION_FIELD,
    is_a,
    is_unrealised,
    new_dict,
    new_tuple,
    pin,
    sequence_items,
    unrealised_value,
    unwrapped,
)
from dynamo_subclass_fix.tracing.classes import computes_like_tensor, is_traced_class
from dynamo_subclass_fix.tracing.state import existing_state, state_of

Arguments = list[VariableTracker]
Keywords = dict[str, VariableTracker]

_BOUND_TYPES: dict[type | None, type] = {
    types.MethodDescriptorType: types.BuiltinMethodType,
    types.WrapperDescriptorType: types.MethodWrapperType,
}


class Instance(TensorWithTFOverrideVariable):
    """One object of a tensor subclass. The graph holds its values as a plain tensor; everything else is here.

    The base class only makes torch's `isinstance` checks treat it as a subclass.
    """

    _nonvar_fields = frozenset(("real", "home", "is_detached", *TensorWithTFOverrideVariable._nonvar_fields))
    _OWN_FIELDS = frozenset(("real", "home", "is_detached", "entries", "fields", "namespace"))

    #: The object itself if it existed before the call, else None.
    real: Any
    #: The tracer of the graph, or subgraph, that made it.
    home: Any
    #: Whether it was made as a new leaf and not as a view.
    is_detached: bool
    #: Writes to its `__dict__` so far. None is a deletion.
    entries: dict[str, VariableTracker | None]
    #: Writes to its slots and to `grad`.
    fields: dict[str, VariableTracker | None]
    #: Its `__dict__`, once the program has asked for that. From then on `entries` is unused.
    namespace: VariableTracker | None

    @classmethod
    def over(cls, tx: Translator, tensor: VariableTracker, kind: type) -> Instance:
        """A new object of class `kind`, with the graph value of `tensor`."""
        return cls.convert(tx, _copy_as(variables.TensorVariable, tensor), kind)

    @classmethod
    def convert(cls, tx: Translator, tensor: Any, kind: type) -> Instance:
        """Turn a plain tracker itself into an object of class `kind`."""
        tensor.__class__, tensor.class_type = cls, kind
        tensor.real, tensor.home, tensor.is_detached = None, tx.output.current_tracer, False
        tensor.entries, tensor.fields, tensor.namespace = {}, {}, None
        tensor.hold(tx, tensor)
        return tensor

    def hold(self, tx: Translator, tensor: VariableTracker) -> None:
        """From now on, have the graph value of `tensor`."""
        self.proxy = tensor.as_proxy()
        self.refresh()
        if not computes_like_tensor(self.class_type):
            state_of(tx.output).owned_nodes[self.proxy.node] = self.class_type

    def refresh(self) -> None:
        """Read size, dtype and the like again, after an operation in place."""
        facts = variables.TensorVariable.specialize(fake_of(self))
        stale = dict.fromkeys(vars(self).keys() & {"size", "_size", "stride", "is_contiguous"})
        self.__dict__.update({**stale, **facts, "class_type": self.class_type})

    def plain(self) -> VariableTracker:
        """The same graph value as an ordinary tensor, for stock Dynamo to work on."""
        return _copy_as(variables.TensorVariable, self)

    def clone(self, **_: Any) -> Instance:
        return self  # A copy would be a second Python object.


def _copy_as(kind: type, tensor: VariableTracker) -> Any:
    copy: Any = object.__new__(kind)
    vars(copy).update({name: value for name, value in vars(tensor).items() if name not in Instance._OWN_FIELDS})
    vars(copy).update({"class_type": torch.Tensor, "source": None, MUTATION_FIELD: None})
    return copy


class Class(variables.UserDefinedClassVariable):
    """A tensor subclass itself."""

    @classmethod
    def of(cls, tx: Translator, kind: type) -> Class:
        return cls(kind, source=pin(tx, kind))


class NativeFunction(variables.TorchInGraphFunctionVariable):
    """A function, method or accessor of torch's, as found on a class or handed to `__torch_function__`."""

    def python_type(self) -> type:
        return type(self.value)

    def reconstruct(self, codegen: Any) -> None:
        codegen(pin(codegen.tx, self.value))


class BoundMethod(VariableTracker):
    def __init__(self, function: VariableTracker, receiver: VariableTracker, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.function, self.receiver = function, receiver

    def python_type(self) -> type:
        unbound = self.function.python_type() if is_a(self.function, NativeFunction) else None
        return _BOUND_TYPES.get(unbound, types.MethodType)

    def call_function(self, tx: Translator, args: Arguments, kwargs: Keywords) -> VariableTracker:
        return self.function.call_function(tx, [self.receiver, *args], kwargs)

    def reconstruct(self, codegen: Any) -> None:
        emit_call(codegen, _bind, self.function, self.receiver)


class ScriptedFunction(VariableTracker):
    """TorchScript sees plain tensors. Dynamo inlines the Python that it was made from, which would not."""

    def __init__(self, stock: VariableTracker, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.stock = stock

    def python_type(self) -> type:
        return torch._C.ScriptFunction


@never_a_root_frame
def _bind(function: Any, receiver: object) -> object:
    return function.__get__(receiver) if hasattr(function, "__get__") else types.MethodType(function, receiver)


def override_arguments(
    tx: Translator, function: VariableTracker, kinds: VariableTracker, args: Arguments, kwargs: Keywords | None
) -> Arguments:
    """What `__torch_function__` is called with. Eager leaves the last out where a call has no keywords."""
    return [function, kinds, new_tuple(args), *([] if kwargs is None else [new_dict(tx, kwargs)])]


def is_tensor(tracker: VariableTracker) -> bool:
    """Dynamo tracks arrays, and some numbers, as tensors too."""
    tracker = tracker.realize()
    return is_a(tracker, variables.TensorVariable) and not is_a(
        tracker, (variables.NumpyNdarrayVariable, variables.UnspecializedPythonVariable)
    )


def is_class(tracker: VariableTracker) -> bool:
    if not is_unrealised(tracker):
        return is_a(unwrapped(tracker), variables.UserDefinedClassVariable) and is_traced_class(tracker.value)
    value: Any = unrealised_value(tracker)
    return issubclass(type(value), type) and is_traced_class(value)


def fake_of(tensor: VariableTracker) -> Any:
    return tensor.as_proxy().node.meta.get("example_value")


def _holds_instance(value: object, depth: int = 3) -> bool:
    if type(value) is list or issubclass(type(value), tuple):
        return depth > 0 and any(_holds_instance(item, depth - 1) for item in value)  # type: ignore[attr-defined]
    return is_traced_class(type(value))


def look_at(tracker: VariableTracker, containers: bool = False) -> VariableTracker:
    """Realise a lazy tracker only if it is an instance, or holds one: realising installs guards."""
    if not is_unrealised(tracker):
        return unwrapped(tracker)
    return tracker.realize() if _holds_instance(unrealised_value(tracker), 3 if containers else 0) else tracker


def leaves(trackers: Iterable[VariableTracker]) -> Iterator[VariableTracker]:
    """The trackers, with lists and tuples opened, as torch opens them to look for overrides."""
    for tracker in trackers:
        tracker = look_at(tracker, containers=True)
        items = sequence_items(tracker)
        if items is None:
            yield tracker
        else:
            yield from leaves(items)


def without_sequences(trackers: Iterable[VariableTracker]) -> Arguments:
    """The trackers that are no list or tuple, for the functions of `torch.overrides`, which open none."""
    return [tracker for tracker in trackers if sequence_items(look_at(tracker, containers=True)) is None]


def has_subclass(tx: Translator) -> bool:
    """Whether the program has shown a subclass, or this frame holds one that it has not used yet."""
    return existing_state(tx.output) is not None or bool(instances_in(tx.symbolic_locals.values()))


def instances_in(
    args: Iterable[VariableTracker], kwargs: Mapping[str, VariableTracker] | None = None
) -> list[Instance]:
    return [leaf for leaf in leaves((*args, *(kwargs or {}).values())) if is_a(leaf, Instance)]
