"""Our variable trackers, and how to find them among the arguments of a call."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch._dynamo import variables
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.variables import VariableTracker
from torch._dynamo.variables.torch_function import TensorWithTFOverrideVariable

from dynamo_subclass_fix.torch_api.bytecode import emit_call
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.frames import frames_of, never_a_root_frame
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.trackers import (
    GETATTR_HOOK,
    MUTATION_FIELD,
    Arguments,
    Keywords,
    Translator,
    call_builtin,
    const,
    is_a,
    is_unrealised,
    new_dict,
    new_tuple,
    pin,
    pinned,
    read_facts_again,
    sequence_items,
    unbroken,
    unpack,
    unrealised_value,
    unwrapped,
)
from dynamo_subclass_fix.tracing.classes import computes_like_tensor, is_traced_class
from dynamo_subclass_fix.tracing.python.exceptions import raise_traced
from dynamo_subclass_fix.tracing.state import existing_state, state_of

if TYPE_CHECKING:
    from typing_extensions import TypeGuard

_BOUND_TYPES: dict[type | None, type] = {
    types.MethodDescriptorType: types.BuiltinMethodType,
    types.WrapperDescriptorType: types.MethodWrapperType,
}


def slot_hook(special: str) -> Callable[..., VariableTracker]:
    """From 2.12 Dynamo imitates CPython's type slots. This answers one by calling the special method behind it."""

    def hook(tensor: VariableTracker, tx: Translator, *args: VariableTracker) -> VariableTracker:
        if special == "__setitem__" and args[1] is None:
            return tensor.call_method(tx, "__delitem__", [args[0]], {})
        return tensor.call_method(tx, special, list(args), {})

    return hook


class Instance(TensorWithTFOverrideVariable):
    """One object of a tensor subclass. The graph holds its values as a plain tensor; everything else is here.

    The base class only makes torch's `isinstance` checks treat it as a subclass.
    """

    _nonvar_fields = TensorWithTFOverrideVariable._nonvar_fields | {"real", "home", "is_detached", "is_view"}
    _OWN_FIELDS = frozenset(("real", "home", "is_detached", "is_view", "entries", "fields", "namespace", "assumed"))

    #: The object itself if it existed before the call, else None.
    real: torch.Tensor | None
    #: The tracer of the graph, or subgraph, that made it.
    home: SubgraphTracer
    #: Whether it was made as a new leaf and not as a view.
    is_detached: bool
    #: Whether it was made as a view, as by `as_subclass`. Its fake need not be one.
    is_view: bool
    #: Writes to its `__dict__` so far. None is a deletion.
    entries: dict[str, VariableTracker | None]
    #: Writes to its slots and to `grad`.
    fields: dict[str, VariableTracker | None]
    #: Its `__dict__`, once the program has asked for that. From then on `entries` is unused.
    namespace: VariableTracker | None
    #: The writes that tell the backward pass what it has assumed of a new instance.
    assumed: list[VariableTracker]

    @classmethod
    def over(cls, tx: Translator, tensor: VariableTracker, kind: type) -> Instance:
        """A new object of class `kind`, with the graph value of `tensor`."""
        return cls.convert(tx, _plain_copy(tensor), kind)

    @classmethod
    def convert(cls, tx: Translator, tensor: Any, kind: type) -> Instance:
        """Turn a plain tracker itself into an object of class `kind`."""
        tensor.__class__, tensor.class_type = cls, kind
        tensor.real, tensor.home, tensor.is_detached, tensor.is_view = None, tx.output.current_tracer, False, False
        tensor.entries, tensor.fields, tensor.namespace, tensor.assumed = {}, {}, None, []
        state_of(tx.output).instances_made += 1
        state_of(tx.output).classes[kind] = None
        tensor.hold(tx, tensor)
        return tensor

    def hold(self, tx: Translator, tensor: VariableTracker) -> None:
        """From now on, have the graph value of `tensor`."""
        self.proxy = tensor.as_proxy()
        read_facts_again(self)
        if not computes_like_tensor(self.class_type):
            state_of(tx.output).owned_nodes[self.proxy.node] = self.class_type

    def plain(self) -> variables.TensorVariable:
        """The same graph value as an ordinary tensor, for stock Dynamo to work on."""
        return _plain_copy(self)

    def clone(self, **_: object) -> Instance:
        return self  # A copy would be a second Python object.

    @unbroken
    def var_getattr(self, tx: Translator, name: str) -> VariableTracker:
        return attributes.get_attribute(tx, self, name)

    @unbroken
    def call_hasattr(self, tx: Translator, name: str) -> VariableTracker:
        return const(attributes.find_attribute(tx, self, name) is not None)

    @unbroken
    def call_function(self, tx: Translator, args: Arguments, kwargs: Keywords) -> VariableTracker:
        return attributes.call_special(tx, self, "__call__", args, kwargs)

    @unbroken
    def call_method(self, tx: Translator, name: str, args: Arguments, kwargs: Keywords) -> VariableTracker:
        if name.startswith("__") and name.endswith("__"):
            return attributes.call_special(tx, self, name, args, kwargs)
        return attributes.get_attribute(tx, self, name).call_function(tx, list(args), kwargs)

    @unbroken
    def call_torch_function(self, tx: Translator, *call: Any) -> VariableTracker:
        return attributes.call_special(tx, self, "__torch_function__", override_arguments(tx, *call))

    def class_type_var(self, tx: Translator) -> VariableTracker:
        return Class.of(tx, self.class_type)

    def get_real_value(self) -> object:
        """What a function under `assume_constant_result` is given."""
        if self.real is None or self.entries or self.fields or self.namespace is not None:
            happened = f"a {self.class_type.__name__} that compiled code made or changed is needed while compiling"
            break_graph(Cause.NEEDED_WHILE_COMPILING, happened)
        return self.real

    @unbroken
    def unpack_var_sequence(self, tx: Translator, idxes: object = None) -> Arguments:
        return unpack(tx, attributes.call_special(tx, self, "__iter__", []))

    def has_unpack_var_sequence(self, tx: Translator) -> bool:
        return True  # The inherited test would iterate to find out, and so fire the overrides once more.

    # Releases have renamed these hooks, so each is defined under all of its names.
    tp_getattro_impl, call_obj_hasattr = var_getattr, call_hasattr
    has_force_unpack_var_sequence = has_unpack_var_sequence
    nb_absolute_impl = slot_hook("__abs__")
    bool_impl = nb_bool_impl = slot_hook("__bool__")
    sq_contains = sq_contains_impl = slot_hook("__contains__")
    nb_float_impl = slot_hook("__float__")
    mp_subscript_impl = sq_item_impl = slot_hook("__getitem__")
    nb_index_impl = slot_hook("__index__")
    nb_int_impl = slot_hook("__int__")
    nb_invert_impl = slot_hook("__invert__")
    tp_iter_impl = slot_hook("__iter__")
    sq_length = mp_length = sq_length_impl = mp_length_impl = slot_hook("__len__")
    nb_negative_impl = slot_hook("__neg__")
    tp_iternext_impl = slot_hook("__next__")
    nb_positive_impl = slot_hook("__pos__")
    mp_ass_subscript_impl = sq_ass_item_impl = slot_hook("__setitem__")


def _plain_copy(tensor: VariableTracker) -> variables.TensorVariable:
    copy = object.__new__(variables.TensorVariable)
    vars(copy).update({name: value for name, value in vars(tensor).items() if name not in Instance._OWN_FIELDS})
    vars(copy).update({"class_type": torch.Tensor, "source": None, MUTATION_FIELD: None})
    return copy


class Class(variables.UserDefinedClassVariable):
    """A tensor subclass itself."""

    @classmethod
    def of(cls, tx: Translator, kind: type) -> Class:
        return cls(kind, source=pin(tx, kind))

    @unbroken
    def call_function(self, tx: Translator, args: Arguments, kwargs: Keywords) -> VariableTracker:
        return calls.construct(tx, self.value, args, kwargs)

    def read(self, tx: Translator, name: str) -> VariableTracker | None:
        found = attributes.find_class_attribute(tx, self.value, name)
        if not (name.startswith("__") or is_a(found, (NativeFunction, BoundMethod, variables.UserFunctionVariable))):
            backward_attributes.note_read(tx, self, name, found)
        return found

    @unbroken
    def var_getattr(self, tx: Translator, name: str) -> VariableTracker:
        found = self.read(tx, name)
        if found is None and not hasattr(self.value, name):
            raise_traced(tx, AttributeError, f"type object '{self.value.__name__}' has no attribute '{name}'")
        return found or getattr(super(), GETATTR_HOOK)(tx, name)

    tp_getattro_impl = var_getattr


class NativeFunction(variables.TorchInGraphFunctionVariable):
    """A function, method or accessor of torch's, as found on a class or handed to `__torch_function__`."""

    def python_type(self) -> type:
        return type(self.value)

    def reconstruct(self, codegen: PyCodegen) -> None:
        codegen(pin(codegen.tx, self.value))

    @unbroken
    def call_function(self, tx: Translator, args: Arguments, kwargs: Keywords) -> VariableTracker:
        return calls.call_native(tx, self.value, args, kwargs)

    @unbroken
    def var_getattr(self, tx: Translator, name: str) -> VariableTracker:
        if not hasattr(self.value, name):
            raise_traced(tx, AttributeError, f"'{type(self.value).__name__}' object has no attribute '{name}'")
        value = getattr(self.value, name)
        if isinstance(value, types.GetSetDescriptorType):
            return NativeFunction(value)
        return const(value) if isinstance(value, (str, type(None))) else pinned(tx, value)

    tp_getattro_impl = var_getattr


class BoundMethod(VariableTracker):
    def __init__(self, function: VariableTracker, receiver: VariableTracker, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.function, self.receiver = function, receiver

    def python_type(self) -> type:
        unbound = self.function.python_type() if is_a(self.function, NativeFunction) else None
        return _BOUND_TYPES.get(unbound, types.MethodType)

    def call_function(self, tx: Translator, args: Arguments, kwargs: Keywords) -> VariableTracker:
        return self.function.call_function(tx, [self.receiver, *args], kwargs)

    def reconstruct(self, codegen: PyCodegen) -> None:
        emit_call(codegen, _bind, self.function, self.receiver)

    @unbroken
    def var_getattr(self, tx: Translator, name: str) -> VariableTracker:
        own = {"__self__": self.receiver, "__func__": self.function, "__call__": self}
        return own.get(name) or call_builtin(tx, getattr, self.function, const(name))

    tp_getattro_impl = var_getattr


class ScriptedFunction(VariableTracker):
    """TorchScript sees plain tensors. Dynamo inlines the Python that it was made from, which would not."""

    def __init__(self, stock: VariableTracker, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.stock = stock

    def python_type(self) -> type:
        return torch._C.ScriptFunction

    @unbroken
    def call_function(self, tx: Translator, args: Arguments, kwargs: Keywords) -> VariableTracker:
        return plain.run_plain(tx, self.stock.call_function, args, kwargs)

    @unbroken
    def var_getattr(self, tx: Translator, name: str) -> VariableTracker:
        return call_builtin(tx, getattr, self.stock, const(name))

    tp_getattro_impl = var_getattr


@never_a_root_frame
def _bind(function: Callable[..., object], receiver: object) -> object:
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
    if is_unrealised(tracker):
        value: Any = unrealised_value(tracker)
        return issubclass(type(value), type) and is_traced_class(value)
    tracker = unwrapped(tracker)
    return is_a(tracker, variables.UserDefinedClassVariable) and is_traced_class(tracker.value)


def is_input(tracker: VariableTracker) -> TypeGuard[Instance]:
    """Whether it is an instance that existed before the call."""
    return is_a(tracker, Instance) and tracker.real is not None


def fake_of(tensor: VariableTracker) -> torch.Tensor:
    return tensor.as_proxy().node.meta.get("example_value")


def _holds_instance(value: object, depth: int = 3) -> bool:
    if type(value) is list or issubclass(type(value), tuple):
        return depth > 0 and any(_holds_instance(item, depth - 1) for item in value)  # type: ignore[attr-defined]
    return is_traced_class(type(value))


def look_at(tracker: VariableTracker, containers: bool = False) -> VariableTracker:
    """Realise a lazy tracker only if it is an instance, or holds one: realising installs guards."""
    if not issubclass(type(tracker), variables.LazyVariableTracker):
        return tracker
    if tracker.is_realized():
        return tracker.unwrap()
    return tracker.realize() if _holds_instance(unrealised_value(tracker), 3 if containers else 0) else tracker


def leaves(trackers: Iterable[VariableTracker]) -> Iterator[VariableTracker]:
    """The trackers, with lists and tuples opened, as torch opens them to look for overrides."""
    return _leaves(trackers, {})


def _leaves(trackers: Iterable[VariableTracker], nests: dict[int, VariableTracker]) -> Iterator[VariableTracker]:
    """A sequence of sequences is opened once, since the ways through a history with shared steps double at each."""
    for tracker in trackers:
        tracker = look_at(tracker, containers=True)
        items = sequence_items(tracker)
        if items is None:
            yield tracker
        elif id(tracker) not in nests:
            if any(sequence_items(unwrapped(item)) for item in items):
                nests[id(tracker)] = tracker
            yield from _leaves(items, nests)


def without_sequences(trackers: Iterable[VariableTracker]) -> Arguments:
    """The trackers that are no list or tuple, for the functions of `torch.overrides`, which open none."""
    return [tracker for tracker in trackers if sequence_items(look_at(tracker, containers=True)) is None]


def has_subclass(tx: Translator) -> bool:
    """Whether the program has shown a subclass, or this frame holds one that it has not used yet."""
    return existing_state(tx.output) is not None or bool(instances_in(tx.symbolic_locals.values()))


def works_on_an_instance(tx: Translator) -> bool:
    """Whether a function that is being traced has an instance, or the class of one, among its variables."""
    held = (leaf for frame in frames_of(tx) for leaf in leaves(frame.symbolic_locals.values()))
    return any(is_a(leaf, (Instance, Class)) for leaf in held)


def instances_in(args: Iterable[VariableTracker], kwargs: Keywords | None = None) -> list[Instance]:
    return [leaf for leaf in leaves((*args, *(kwargs or {}).values())) if is_a(leaf, Instance)]


# The trackers answer by Python's and torch's rules, and those rules make and look at trackers. These imports come last
# because the two need each other, and the package imports this module first.
from dynamo_subclass_fix.tracing.backward import attributes as backward_attributes  # noqa: E402
from dynamo_subclass_fix.tracing.dispatch import calls, plain  # noqa: E402
from dynamo_subclass_fix.tracing.python import attributes  # noqa: E402
