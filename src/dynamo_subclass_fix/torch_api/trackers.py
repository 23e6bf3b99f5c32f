"""Dynamo's variable trackers: making them, looking into them, and the names of their hooks.

The import works from torch 2.1 on, for the sake of `const` and `GETATTR_HOOK`. The rest needs 2.4.
"""

from __future__ import annotations

import operator
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast

from torch._dynamo import config, utils, variables
from torch._dynamo.source import GlobalSource, Source
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import ConstantVariable, TupleVariable, VariableTracker
from torch._dynamo.variables.builder import SourcelessBuilder, VariableBuilder, wrap_fx_proxy
from torch.fx import Node

from dynamo_subclass_fix.torch_api.release import RELEASE

if TYPE_CHECKING:
    from typing_extensions import TypeGuard

#: What traces one frame. Dynamo annotates the translators of inlined frames with this class too.
Translator = InstructionTranslator
Arguments = list[VariableTracker]
Keywords = dict[str, VariableTracker]
#: The method of Dynamo's that a wrapper is put around, where that gives a tracker.
Original = Callable[..., VariableTracker]
Kind = TypeVar("Kind")
Hook = TypeVar("Hook", bound=Callable[..., object])

#: The method through which Dynamo reads an attribute of a tracker.
GETATTR_HOOK = "var_getattr" if RELEASE < (2, 14) else "tp_getattro_impl"
HASATTR_HOOK = "call_hasattr" if RELEASE < (2, 7) else "call_obj_hasattr"
MUTATION_FIELD = "mutable_local" if RELEASE < (2, 6) else "mutation_type"
#: Whether `requires_grad_()` is traced on a tensor that the graph computes and does not return.
TRACES_NEW_LEAVES = RELEASE >= (2, 12)
#: Before this, Dynamo traces `.data` as `detach()`, which shares the version counter.
DATA_HAS_OWN_VERSION = RELEASE >= (2, 5)
#: Before this, Dynamo treats most variables of a closure as local ones.
TRACKS_EVERY_CELL = RELEASE >= (2, 6)
#: Before this, Dynamo forgets the changes to a deque from outside.
TRACKS_DEQUES = RELEASE >= (2, 6)
NEXT_TAKES_A_DEFAULT = RELEASE >= (2, 9)

_PIN_PREFIX = "__subclass_fix"
_CALLABLES = {
    "builtin": "BuiltinVariable GetAttrBuiltinVariable HasAttrBuiltinVariable SetAttrBuiltinVariable "
    "IterBuiltinVariable IntBuiltinVariable FloatBuiltinVariable ComplexBuiltinVariable BoolBuiltinVariable "
    "StrBuiltinVariable ListBuiltinVariable TupleBuiltinVariable",
    "functions": "SkipFunctionVariable PolyfilledFunctionVariable",
    "misc": "GetAttrVariable",
    "tensor": "TensorSubclassVariable",
    "torch": "TorchInGraphFunctionVariable",
    "user_defined": "UserDefinedClassVariable UserDefinedObjectVariable",
}
_DESCRIPTORS = "MethodWrapperVariable MethodDescriptorVariable WrapperDescriptorVariable BoundBuiltinMethodVariable"


def const(value: object) -> VariableTracker:
    return ConstantVariable(value) if RELEASE < (2, 2) else ConstantVariable.create(value)


def pending_writes(tx: Translator, tracker: VariableTracker) -> Keywords:
    """The attributes that traced code has set or deleted on the object."""
    key = getattr(tracker, MUTATION_FIELD) if RELEASE < (2, 6) else tracker
    return tx.output.side_effects.store_attr_mutations.get(key, {})


def native_callable_trackers() -> list[type]:
    """The trackers whose `call_function` handles a callable that Dynamo does not inline."""
    found = []
    for module in (*_CALLABLES, "descriptors"):
        namespace = sys.modules.get(f"{variables.__name__}.{module}")
        for name in f"{_CALLABLES.get(module, '')} {_DESCRIPTORS}".split():
            kind = getattr(namespace, name, None)
            if kind is not None and "call_function" in vars(kind) and kind not in found:
                found.append(kind)
    return found


def key_wrapper() -> type:
    """The class in which Dynamo wraps each key of a dict or a set."""
    if RELEASE < (2, 12):
        return variables.ConstDictVariable._HashableTracker
    return variables.hashable.HashableTracker  # type: ignore[attr-defined]


def unbroken(hook: Hook) -> Hook:
    """With `nested_graph_breaks`, Dynamo would resume inside a function that the hook inlines, and skip the rest."""
    settings: Any = config

    def run(*args: object, **kwargs: object) -> object:
        if not settings.nested_graph_breaks:
            return hook(*args, **kwargs)
        with settings.patch(nested_graph_breaks=False):
            return hook(*args, **kwargs)

    return cast(Hook, run) if hasattr(config, "nested_graph_breaks") else hook


def is_a(tracker: object, kind: type[Kind] | tuple[type[Kind], ...]) -> TypeGuard[Kind]:
    """`isinstance` would realise a lazy tracker, which installs guards."""
    return issubclass(type(tracker), kind)


def is_unrealised(tracker: VariableTracker) -> bool:
    return issubclass(type(tracker), variables.LazyVariableTracker) and not tracker.is_realized()


def unwrapped(tracker: VariableTracker) -> VariableTracker:
    """What a lazy tracker has become. Dynamo now and then passes a bare string for a tracker, which stays as it is."""
    return tracker.unwrap() if issubclass(type(tracker), variables.LazyVariableTracker) else tracker


def unrealised_value(tracker: VariableTracker) -> object:
    return getattr(vars(tracker)["_cache"], "value", None)


def unread_type(tracker: VariableTracker) -> type | None:
    """That of a value which has not been read, without a guard on it. None for any other."""
    return type(unrealised_value(tracker)) if is_unrealised(tracker) else None


def build(tx: Translator, value: object, source: Source | None = None) -> VariableTracker:
    return SourcelessBuilder.create(tx, value) if source is None else VariableBuilder(tx, source)(value)


def lazy(value: object, source: Source) -> VariableTracker:
    """A tracker that guards on its value only if the value is used."""
    return variables.LazyVariableTracker.create(value, source)


def pin(tx: Translator, value: object) -> GlobalSource:
    """A source that gives this very object, to guards and to generated code."""
    return GlobalSource(tx.output.install_global_by_id(_PIN_PREFIX, value))


def is_pin(source: Source) -> bool:
    return isinstance(source, GlobalSource) and source.global_name.startswith(_PIN_PREFIX)


def pinned(tx: Translator, value: object) -> VariableTracker:
    return build(tx, value, pin(tx, value))


def call_pinned(tx: Translator, function: object, *args: VariableTracker) -> VariableTracker:
    return pinned(tx, function).call_function(tx, list(args), {})


def add_call(tx: Translator, function: object, *args: object) -> VariableTracker:
    """Put a call into the graph as it is. The arguments are proxies or literals."""
    return wrap_fx_proxy(tx, tx.output.create_proxy("call_function", function, args, {}))


def call_builtin(tx: Translator, function: object, *args: VariableTracker) -> VariableTracker:
    return builtin(tx, function).call_function(tx, list(args), {})


def builtin(tx: Translator, function: object) -> VariableTracker:
    return variables.BuiltinVariable(function) if RELEASE < (2, 12) else build(tx, function)


def new_tuple(items: Iterable[VariableTracker]) -> TupleVariable:
    return TupleVariable(list(items))


def new_list(tx: Translator, items: Iterable[VariableTracker]) -> VariableTracker:
    return call_builtin(tx, list, new_tuple(items))


def new_dict(tx: Translator, items: Mapping[str, VariableTracker]) -> VariableTracker:
    """The values are put in afterwards, as the call would read them."""
    table: Any = builtin(tx, dict).call_function(tx, [], dict.fromkeys(items, const(None)))
    table.items.update(zip(list(table.items), items.values()))
    return table


def dict_items(tracker: VariableTracker) -> list[tuple[VariableTracker, VariableTracker]]:
    return [(key.vt, value) for key, value in tracker.items.items()]  # type: ignore[attr-defined]


def unpack(tx: Translator, iterable: VariableTracker) -> Arguments:
    if RELEASE < (2, 5):
        return list(iterable.unpack_var_sequence(tx))
    if RELEASE < (2, 13):
        return list(iterable.force_unpack_var_sequence(tx))
    return list(call_builtin(tx, list, iterable).items)  # type: ignore[attr-defined]


_SEQUENCES: tuple[type, ...] = (variables.ListVariable, TupleVariable)
if RELEASE >= (2, 11):
    _SEQUENCES += (variables.UserDefinedTupleVariable,)  # type: ignore[attr-defined]


def sequence_items(tracker: VariableTracker) -> Arguments | None:
    """The very list that holds the items of a list, tuple or named tuple."""
    return getattr(tracker, "items", None) if is_a(tracker, _SEQUENCES) else None


def _may_hold_natives(tracker: VariableTracker) -> bool:
    """Asking a container for its value would guard on all of its items."""
    return not is_a(tracker, ConstantVariable) and not hasattr(tracker, "items")


def known_value(tracker: VariableTracker, default: object = None) -> Any:
    """The function, class or descriptor that a tracker stands for."""
    if is_a(tracker, variables.GetAttrVariable):
        owner = known_value(tracker.obj.realize()) if _may_hold_natives(tracker.obj.realize()) else None
        return default if owner is None else getattr(owner, tracker.name, default)
    if type(tracker) is variables.UserDefinedObjectVariable:
        return tracker.value if type(tracker.value).__module__ == "builtins" else default
    if is_a(
        tracker, (variables.UserDefinedObjectVariable, variables.NestedUserFunctionVariable, variables.NNModuleVariable)
    ):
        return default
    return tracker.as_python_constant() if tracker.is_python_constant() else default


def new_object(tx: Translator, cls: type) -> VariableTracker:
    """`object.__new__(cls)`."""
    effects: Any = tx.output.side_effects
    if RELEASE < (2, 7):
        return effects.track_object_new(pin(tx, cls), cls, variables.UserDefinedObjectVariable, {})
    extra = {"tx": tx} if "tx" in effects.track_new_user_defined_object.__code__.co_varnames else {}
    return effects.track_new_user_defined_object(builtin(tx, object), pinned(tx, cls), [], **extra)


def modules_that_run_fakes() -> list[types.ModuleType]:
    """Each has its own name for Dynamo's `get_fake_value`."""
    loaded = (module for name, module in sorted(sys.modules.items()) if name.startswith("torch._dynamo."))
    return [module for module in loaded if type(module) is types.ModuleType and "get_fake_value" in vars(module)]


def read_facts_again(tensor: VariableTracker) -> None:
    """Its size, `requires_grad` and the like, after an operation in place."""
    facts = variables.TensorVariable.specialize(tensor.as_proxy().node.meta["example_value"])
    stale = dict.fromkeys(vars(tensor).keys() & {"size", "_size", "stride", "is_contiguous"})
    vars(tensor).update({**stale, **facts, "class_type": vars(tensor)["class_type"]})


def run_assigned_item(tx: Translator, is_wanted: Callable[[Node], object]) -> None:
    """Call this right after `tensor[index] = value`, which older releases put into the graph without running it."""
    node = next(iter(reversed(tx.output.current_tracer.graph.nodes)), None)
    if node is not None and node.target is operator.setitem and is_wanted(node):
        utils.get_fake_value(node, tx, allow_non_graph_fake=True)
