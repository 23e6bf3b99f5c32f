"""A call to one of torch's functions with an instance among the arguments."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch._dynamo.variables import SymNodeVariable, TorchInGraphFunctionVariable, VariableTracker

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.dispatch_state import REDISPATCH, is_skipping, take_skip, traced_modes
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.trackers import (
    Arguments,
    Keywords,
    Translator,
    call_builtin,
    const,
    is_a,
    known_value,
    new_dict,
)
from dynamo_subclass_fix.tracing.backward.activations import WATCHING_METHODS, refuse_watching_after_use
from dynamo_subclass_fix.tracing.classes import (
    TENSOR_METHOD_NAMES,
    computes_like_tensor,
    is_tensor_accessor,
    is_torch_code,
)
from dynamo_subclass_fix.tracing.dispatch.custom_operators import note_operands
from dynamo_subclass_fix.tracing.dispatch.inlining import inline, would_notice
from dynamo_subclass_fix.tracing.dispatch.plain import Operation, run_plain
from dynamo_subclass_fix.tracing.dispatch.probe import OverrideCall, ask_eager
from dynamo_subclass_fix.tracing.dispatch.tensor_methods import call_accessor, call_tensor_method, is_binary_operator
from dynamo_subclass_fix.tracing.dispatch.torch_function import Claimants, claimants_among, dispatch
from dynamo_subclass_fix.tracing.trackers import instances_in

if TYPE_CHECKING:
    from typing_extensions import TypeGuard

_OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
_QUANTISERS = (torch.quantize_per_tensor, torch.quantize_per_channel, torch.quantize_per_tensor_dynamic)
_PUBLIC_C_MODULES = {"torch", *(f"torch._C._{name}" for name in ("nn", "linalg", "fft", "special", "sparse", "nested"))}


def is_tensors_own(function: object) -> bool:
    return id(function) in TENSOR_METHOD_NAMES or is_tensor_accessor(function)


def call_torch(tx: Translator, function: Any, args: Arguments, kwargs: Keywords, stock: Operation) -> VariableTracker:
    """`stock` is how Dynamo traces the function on plain tensors."""
    name = TENSOR_METHOD_NAMES.get(id(function))
    if function is REDISPATCH:  # Dynamo cannot take the None that an override gets where a call has no keywords.
        is_none = [arg.python_type() is type(None) for arg in args[3:]]
        return stock(tx, [*args[:3], new_dict(tx, {})] if is_none == [True] else args, kwargs)
    if name == "__iter__":
        return _iterate(tx, args[0])
    if name in WATCHING_METHODS and args:
        refuse_watching_after_use(tx, args[0])
    if is_skipping(tx) and isinstance(function, types.FunctionType):
        return inline(tx, function, args, kwargs)  # Its own check passes, and the calls within it dispatch.
    is_skipped = take_skip(tx)
    claimants = {} if is_skipped else claimants_among(tx, (*args, *kwargs.values()))
    report = None
    if claimants or (traced_modes(tx) and not is_skipped):
        report = _report(tx, function, args, kwargs, claimants)
        result = None if report is None else dispatch(tx, report, claimants, is_binary_operator(name))
        if result is not None:
            return result

    instances = instances_in(args, kwargs)
    if isinstance(function, types.FunctionType):
        # A function that reports nothing itself may still call others that do.
        is_observed = (bool(claimants) and report is None) or would_notice(tx, function, instances)
        if is_observed and not _is_dynamos_business(function):
            return inline(tx, function, args, kwargs)
    elif not _is_operation(function):
        for instance in instances:
            if not computes_like_tensor(instance.class_type):
                happened = f"{function} goes into the graph whole, and would not see a {instance.class_type.__name__}"
                break_graph(Cause.UNSEEN_CLASS, happened)
    if isinstance(function, _OPERATORS):
        note_operands(tx, function, instances)
    if function in _QUANTISERS:  # Their fake results are not quantised, so we would take `dequantize()` for a no-op.
        break_graph(Cause.UNSEEN_CLASS, f"`{function.__name__}` is given a subclass")
    if is_idle_dropout(function, args, kwargs):
        return args[0]
    if name is not None:
        return call_tensor_method(name, tx, args, kwargs)
    if is_tensor_accessor(function):
        return call_accessor(function, tx, args, kwargs)
    return run_plain(tx, stock, args, kwargs)


def _is_operation(function: object) -> bool:
    """Whether the function reaches a tensor through `__torch_function__` alone. Dynamo counts `math` as torch."""
    if isinstance(function, types.BuiltinFunctionType):
        return function.__module__ != "math"
    return isinstance(function, _OPERATORS) or is_tensors_own(function)


def _is_dynamos_business(function: types.FunctionType) -> bool:
    """Dynamo models these itself. The wrappers of `vmap` and `grad` have no class in eager either."""
    is_transform = str(function.__module__).startswith("torch._functorch")
    return is_transform or function in TorchInGraphFunctionVariable._get_handlers()


def _report(
    tx: Translator, function: Callable[..., object], args: Arguments, kwargs: Keywords, claimants: Claimants
) -> OverrideCall | None:
    if isinstance(function, _OPERATORS):
        return OverrideCall(function, list(claimants), args, kwargs)
    return ask_eager(tx, function, args, kwargs, list(claimants)) if _is_safe_to_try(function) else None


def _is_safe_to_try(function: object) -> bool:
    """Whether calling it on dummies can do no harm."""
    if isinstance(function, types.FunctionType):
        is_overridable = "handle_torch_function" in function.__code__.co_names or function in _overridable()
        return is_torch_code(function) and is_overridable
    return is_tensors_own(function) or getattr(function, "__module__", None) in _PUBLIC_C_MODULES


@functools.cache
def _overridable() -> frozenset[object]:
    return frozenset(f for functions in torch.overrides.get_overridable_functions().values() for f in functions)


def is_dropout(function: object) -> bool:
    return function is torch.dropout or function is torch.nn.functional.dropout


def is_idle_dropout(function: object, args: Arguments, kwargs: Keywords) -> bool:
    """Dropout that drops nothing returns its very argument in eager, but a copy on fake tensors."""
    if not (args and is_dropout(function)):
        return False
    given = {**dict(zip(("p", "training"), args[1:])), **kwargs}
    rate, training = given.get("p", const(0.5)), given.get("training", given.get("train", const(True)))
    rate = rate.evaluate_expr() if isinstance(rate, SymNodeVariable) else known_value(rate.realize())
    return rate == 0 or (rate is not None and 0 < rate <= 1 and known_value(training.realize()) is False)


def _iterate(tx: Translator, tensor: VariableTracker) -> VariableTracker:
    """`Tensor.__iter__` reports nothing itself; overrides see the `dim` and the `unbind` that it calls."""
    if tensor.call_method(tx, "dim", [], {}).as_python_constant() == 0:
        break_graph(Cause.FAILS_IN_EAGER, "a 0-d Tensor is iterated over")
    return call_builtin(tx, iter, tensor.call_method(tx, "unbind", [const(0)], {}))


def with_known_flags(tx: Translator, callee: VariableTracker, kwargs: Keywords) -> Keywords:
    """Torch's native functions refuse a symbolic truth value, such as `is_causal=length > 1`, so it is guarded on."""
    if not (kwargs and is_a(callee, TorchInGraphFunctionVariable) and inspect.isbuiltin(callee.value)):
        return kwargs
    return {
        name: const(value.evaluate_expr(tx.output)) if _is_symbolic_flag(value) else value
        for name, value in kwargs.items()
    }


def _is_symbolic_flag(value: VariableTracker) -> TypeGuard[SymNodeVariable]:
    return is_a(value, SymNodeVariable) and isinstance(value.sym_num, torch.SymBool) and value.sym_num.node.has_hint()
