"""`__torch_function__` and `__torch_dispatch__`: the class's rules first, then the defaults, then `dense()`."""

from __future__ import annotations

import inspect
import types as python_types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket

from dynamo_subclass_fix.protocol import blanks, distributed
from dynamo_subclass_fix.protocol.callers import calling_module
from dynamo_subclass_fix.protocol.fallback import PassingView, fall_back, finish_view, refuse_passing_views
from dynamo_subclass_fix.protocol.gradients import differentiable_dense, with_wrapper_gradients
from dynamo_subclass_fix.protocol.rules import COPYING_RULES, Rule, first_answer, lookup
from dynamo_subclass_fix.protocol.wrapper import Wrapper, fields_of, values_of
from dynamo_subclass_fix.torch_api import schemas
from dynamo_subclass_fix.torch_api.schemas import Args, Kwargs
from dynamo_subclass_fix.torch_api.tensors import leaves_of

# `differentiable_dense` calls `alias_copy` so that autograd records the step from a wrapper to its values.
_DEFAULT_RULES: dict[object, Rule] = {
    **COPYING_RULES,
    torch.ops.aten.alias_copy.default: lambda wrapper: values_of(wrapper).clone(),
}
_DEFAULT_RULES[torch.ops.aten.empty_like.default] = blanks.moved_empty
_GET_DATA, _SET_DATA = vars(torch._C.TensorBase)["data"].__get__, vars(torch._C.TensorBase)["data"].__set__
_BACKWARD_PASSES = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_RAW_ACCESS = (Tensor.__dlpack__, Tensor.apply_)
_ADDRESSES = (Tensor.untyped_storage, Tensor.storage, Tensor.data_ptr)
_NATIVE = (python_types.BuiltinFunctionType, python_types.MethodDescriptorType)


def call_operator(call: schemas.OperatorCall, types: Sequence[type]) -> object:
    operator, args, kwargs = call
    rules = distributed.rules_for(call, lookup((cls for cls in types if issubclass(cls, Wrapper)), operator))
    if operator in _DEFAULT_RULES:
        rules.append(_DEFAULT_RULES[operator])
    with torch._C.DisableTorchFunctionSubclass():
        result = first_answer(rules, args, kwargs)
        if result is NotImplemented:
            return fall_back(call)
        return finish_view(call, result) if schemas.is_view(operator) else call.with_written_results(result)


def call_function(function: Rule, types: Sequence[type[Tensor]], args: Args, kwargs: Kwargs) -> object:
    ours: list[type] = [cls for cls in types if issubclass(cls, Wrapper)]
    result = first_answer(_function_rules(function, ours, args, kwargs), args, kwargs)
    if result is not NotImplemented:
        with torch._C.DisableTorchFunctionSubclass():
            return with_wrapper_gradients(result, function, args, kwargs)
    if function in blanks.BLANK_RULES and (result := _blank(function, ours, args, kwargs)) is not NotImplemented:
        return result
    # Tensor's default handler gives up when it sees an unrelated class, so the others are not told of ours.
    others = tuple(cls for cls in types if cls not in ours and cls is not Tensor)
    for cls in others:
        result = cls.__torch_function__(function, others, args, kwargs)
        if result is not NotImplemented:
            break
    else:
        if function in _BACKWARD_PASSES:
            return _without_override_check(inspect.unwrap(function))(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            result = _call_without_rule(function, args, kwargs)
    results = result if isinstance(result, (tuple, list)) else (result,)
    if any(isinstance(each, PassingView) for each in results) and not distributed.is_called_by_distributed():
        refuse_passing_views(*results)
    return result


def _blank(function: Rule, types: Sequence[type], args: Args, kwargs: Kwargs) -> object:
    operator, rule = blanks.BLANK_RULES[function]
    is_for_a_shard = function is Tensor.new_zeros and distributed.is_called_by_distributed()
    if is_for_a_shard or lookup(types, operator):
        return NotImplemented
    return rule(*args, **kwargs)


def _without_override_check(function: python_types.FunctionType) -> Rule:
    """A backward pass must run with overrides on: checkpointing repeats the forward pass, and with it the rules."""
    checks = {name: lambda *values: False for name in function.__globals__ if name.startswith("has_torch_function")}
    unchecked = python_types.FunctionType(
        function.__code__, {**function.__globals__, **checks}, None, function.__defaults__, function.__closure__
    )
    unchecked.__kwdefaults__ = function.__kwdefaults__
    return unchecked


def _function_rules(function: Rule, types: Sequence[type], args: Args, kwargs: Kwargs) -> list[Rule]:
    if isinstance(function, OpOverload):
        return lookup(types, function) if schemas.is_composite(function) else []
    rules = lookup(types, function)
    # A rule for aten.linear would never be reached by dispatch, so it is run for the function of that name.
    if not rules and isinstance(function, (*_NATIVE, OpOverloadPacket)):
        for packet in lookup(types, function.__name__)[:1]:
            operator = _overload_taking(packet, args, kwargs)
            if operator is not None and schemas.is_composite(operator):
                return lookup(types, operator)
    return rules


def _overload_taking(packet: OpOverloadPacket, args: Args, kwargs: Kwargs) -> OpOverload | None:
    try:
        return getattr(packet, torch._C._jit_resolve_packet(packet._qualified_op_name, *args, **kwargs))
    except RuntimeError:  # Python's spelling of the call, such as reshape(2, 3), fits no schema.
        return None


def _call_without_rule(function: Rule, args: Sequence[Any], kwargs: Kwargs) -> object:
    if function is Tensor.tolist:
        return differentiable_dense(args[0]).tolist()
    # Torch's own would use the wrapper's storage, which has no memory, and crash the process.
    if function is Tensor.share_memory_:
        for inner in leaves_of(args[0]):
            inner.share_memory_()
        return args[0]
    if function is Tensor.is_shared:
        return all(inner.is_shared() for inner in leaves_of(args[0]))
    if function in _RAW_ACCESS:
        name = type(args[0]).__name__
        raise TypeError(f"A {name} has no memory of its own for {function.__name__}(). Use `.dense()` or a field.")
    if function in _ADDRESSES and calling_module().startswith("safetensors."):
        raise TypeError(
            f"dynamo_subclass_fix: safetensors saves a {type(args[0]).__name__} only with the patch "
            "`safetensors-files`. Import dynamo_subclass_fix before safetensors, and leave that patch on."
        )
    if function == _GET_DATA and args[0].requires_grad:
        data = _GET_DATA(args[0])
        vars(data)[blanks.STANDS_FOR_TRAINED] = True
        return data
    handler: Rule = _set_data if function == _SET_DATA else function
    return handler(*args, **kwargs)


def _set_data(target: Tensor, source: Wrapper) -> None:
    """Torch would take the source's shape and keep the target's fields."""
    if type(source) is not type(target):
        raise TypeError(
            f"The `.data` of a {type(target).__name__} cannot be set to a {type(source).__name__}. "
            "Use copy_(), or replace the tensor or parameter itself."
        )
    _SET_DATA(target, source)
    vars(target).update(fields_of(source))
