"""The `__torch_function__` protocol: who is asked, in which order, and the default answer."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor
from torch._dynamo import variables
from torch._dynamo.variables import VariableTracker
from torch._dynamo.variables.torch_function import TensorWithTFOverrideVariable

from dynamo_subclass_fix.torch_api import dispatch_state
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.guards import guard_with
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.trackers import (
    Keywords,
    Translator,
    const,
    dict_items,
    is_a,
    new_tuple,
    pin,
    pinned,
    unpack,
)
from dynamo_subclass_fix.tracing.backward.overrides import ask_overrides
from dynamo_subclass_fix.tracing.classes import MISSING, NO_DISPATCH, find_in_mro, has_own_torch_function
from dynamo_subclass_fix.tracing.dispatch.plain import map_result
from dynamo_subclass_fix.tracing.dispatch.probe import OverrideCall
from dynamo_subclass_fix.tracing.python.class_lookup import find_member
from dynamo_subclass_fix.tracing.python.construction import adopt, view_as_class
from dynamo_subclass_fix.tracing.state import state_of
from dynamo_subclass_fix.tracing.trackers import (
    Instance,
    NativeFunction,
    fake_of,
    has_subclass,
    is_tensor,
    leaves,
    without_sequences,
)
from dynamo_subclass_fix.tracing.wrappers.overrides import inline_override, is_wrapper_with_override

Claimants = dict[type, VariableTracker]


def claimants_among(tx: Translator, arguments: Iterable[VariableTracker]) -> Claimants:
    """For each class whose `__torch_function__` has a say, the first argument of that class."""
    found: Claimants = {}
    if dispatch_state.subclass_dispatch_enabled(tx):
        for leaf in leaves(arguments):
            if _claims(tx, leaf.realize()) or is_wrapper_with_override(leaf.realize()):
                found.setdefault(leaf.python_type(), leaf.realize())
    # On their own, wrappers are asked within the graph.
    return {} if all(map(is_wrapper_with_override, found.values())) else found


def _claims(tx: Translator, tracker: VariableTracker) -> bool:
    if is_a(tracker, Instance):
        member = find_member(tx, tracker.class_type, "__torch_function__")
        return member is not None and member.raw is not NO_DISPATCH
    if is_a(tracker, (TensorWithTFOverrideVariable, variables.UserDefinedObjectVariable)):
        return find_in_mro(tracker.python_type(), "__torch_function__") not in (MISSING, NO_DISPATCH)
    return False


def is_not_implemented(result: VariableTracker) -> bool:
    return is_a(result.unwrap(), variables.ConstantVariable) and result.as_python_constant() is NotImplemented


def dispatch(
    tx: Translator, call: OverrideCall, claimants: Claimants, is_operator: bool = False
) -> VariableTracker | None:
    """Offer the call to the modes and then to the classes. None if nobody has a say."""
    kinds = _most_derived_first(call.types)
    kinds_tracker = new_tuple(pinned(tx, kind) for kind in kinds)
    if modes := dispatch_state.traced_modes(tx):
        result = modes.call_torch_function_mode(
            tx, NativeFunction(call.function), kinds_tracker, call.args, call.kwargs or {}
        )
        if not is_not_implemented(result):
            return result
    asked = [claimants[kind] for kind in kinds if kind in claimants]
    if not asked:
        return None
    _refuse_untraced_overrides(tx, call)

    def ask(function: VariableTracker) -> VariableTracker:
        for claimant in asked:
            kwargs = call.kwargs if is_a(claimant, Instance) else call.kwargs or {}
            if is_wrapper_with_override(claimant):
                result = inline_override(tx, claimant, function, kinds_tracker, call.args, call.kwargs)
            else:
                result = claimant.call_torch_function(tx, function, kinds_tracker, call.args, kwargs)  # type: ignore[attr-defined]
            if not is_not_implemented(result):
                break
        return result

    result = ask_overrides(tx, call, ask)
    if is_operator or not is_not_implemented(result):
        return result  # Torch's operators turn the TypeError into NotImplemented.
    names = ", ".join(kind.__name__ for kind in kinds)
    break_graph(Cause.FAILS_IN_EAGER, f"no __torch_function__ of {names} accepts `{call.function.__name__}`")


def _most_derived_first(kinds: Iterable[type]) -> list[type]:
    ordered: list[type] = []
    for kind in kinds:
        ordered.insert(next((i for i, other in enumerate(ordered) if issubclass(kind, other)), len(ordered)), kind)
    return ordered


def _refuse_untraced_overrides(tx: Translator, call: OverrideCall) -> None:
    """What torch runs within the graph would come after the override that we inline, and not ahead of it."""
    for leaf in leaves((*call.args, *(call.kwargs or {}).values())):
        is_in_graph = type(leaf.realize()) is variables.TensorVariable and not is_wrapper_with_override(leaf.realize())
        if is_in_graph and has_own_torch_function(leaf.python_type()):
            happened = f"a {leaf.python_type().__name__} meets another subclass that has __torch_function__"
            break_graph(Cause.MIXED_OVERRIDES, happened)
    _refuse_untraced_modes(tx)


def _refuse_untraced_modes(tx: Translator) -> None:
    if dispatch_state.TRACES_MODES:
        return
    if not dispatch_state.no_mode_is_active():
        break_graph(Cause.FUNCTION_MODE, "this torch cannot trace a TorchFunctionMode")
    state = state_of(tx.output)
    if not state.guards_modes:
        state.guards_modes = True
        guard_with(pin(tx, Tensor), dispatch_state.no_mode_is_active, lambda _: "no TorchFunctionMode is active")


def disable_all_dispatch(tx: Translator, callee: VariableTracker) -> VariableTracker | None:
    """`torch._C.DisableTorchFunction()`, where the release lacks it and the program has a subclass."""
    if dispatch_state.TRACES_DISABLING_ALL or vars(callee).get("value") is not torch._C.DisableTorchFunction:
        return None
    if tx.output.export or not (has_subclass(tx) or dispatch_state.CRASHES_AT_DISABLING_ALL):
        return None
    _refuse_untraced_modes(tx)
    return variables.ctx_manager.TorchFunctionDisableVariable.create(tx)  # On those releases it turns modes off too.


def _keywords(kwargs: VariableTracker | None) -> Keywords:
    items = dict_items(kwargs) if isinstance(kwargs, variables.ConstDictVariable) else ()
    return {key.as_python_constant(): value for key, value in items}


def call_without_dispatch(
    tx: Translator,
    func: VariableTracker,
    types: VariableTracker,
    args: VariableTracker | None = None,
    kwargs: VariableTracker | None = None,
) -> VariableTracker:
    """`torch._C._disabled_torch_function_impl`."""
    keywords = _keywords(kwargs)
    with dispatch_state.subclass_dispatch(tx, enabled=False):
        return func.call_function(tx, [] if args is None else unpack(tx, args), keywords)


def default_torch_function(
    tx: Translator,
    cls: VariableTracker,
    func: VariableTracker,
    types: VariableTracker,
    args: VariableTracker | None = None,
    kwargs: VariableTracker | None = None,
) -> VariableTracker:
    """`Tensor.__torch_function__`: compute, and give the class to every tensor in the result."""
    kind = cls.as_python_constant()
    if not all(issubclass(kind, other.as_python_constant()) for other in unpack(tx, types)):
        return const(NotImplemented)
    result = call_without_dispatch(tx, func, types, args, kwargs)
    function = func.value if isinstance(func, variables.TorchInGraphFunctionVariable) else None
    if kind is Tensor or function in torch.overrides.get_default_nowrap_functions():
        return result
    given = [*(unpack(tx, args) if args else ()), *_keywords(kwargs).values()]
    given_fakes = {id(fake_of(leaf)) for leaf in leaves(given) if is_a(leaf, variables.TensorVariable)}

    def convert(item: VariableTracker) -> VariableTracker:
        if not is_tensor(item) or issubclass(item.python_type(), kind):
            return item
        is_fresh = function is not None and item.source is None and id(fake_of(item)) not in given_fakes
        return adopt(tx, item.realize(), kind) if is_fresh else view_as_class(tx, item.realize(), kind)

    return map_result(tx, convert, result)


def has_torch_function(tx: Translator, *arguments: VariableTracker) -> VariableTracker:
    if dispatch_state.take_skip(tx):
        return const(False)
    return const(bool(claimants_among(tx, arguments) or dispatch_state.traced_modes(tx)))


def handle_torch_function(
    tx: Translator,
    public_api: VariableTracker,
    relevant_args: VariableTracker,
    /,
    *args: VariableTracker,
    **kwargs: VariableTracker,
) -> VariableTracker:
    relevant = unpack(tx, relevant_args)
    # Unlike the C++ route, this one does not look into lists, and counts a plain tensor among the types.
    claimants = claimants_among(tx, without_sequences(relevant))
    kinds = [
        item.python_type()
        for item in relevant
        if isinstance(item, variables.TensorVariable) or _claims(tx, item.realize())
    ]
    kinds = [kind for kind in dict.fromkeys(kinds) if kind is Tensor or kind in claimants]
    result = dispatch(tx, OverrideCall(public_api.as_python_constant(), kinds, list(args), kwargs), claimants)
    return result or break_graph(Cause.FAILS_IN_EAGER, "handle_torch_function() found no override")
