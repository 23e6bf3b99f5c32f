"""Facts about tensor classes, read without running any of their code."""

from __future__ import annotations

import itertools
import types
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import config
from torch.nn.parameter import UninitializedTensorMixin  # type: ignore[attr-defined]

from dynamo_subclass_fix.torch_api.tensors import tensor_property, tensors_of

MISSING: Any = object()
NO_DISPATCH = torch._C._disabled_torch_function_impl
DEFAULT_DISPATCH = vars(Tensor)["__torch_function__"]
TORCH_BASES = frozenset((*Tensor.__mro__, torch.nn.Parameter))
ATTRIBUTE_HOOKS = frozenset(("__getattr__", "__getattribute__"))
QUESTIONS_ABOUT_FUNCTIONS = (torch.overrides.resolve_name, torch.overrides.is_tensor_method_or_property)
_IDENTITY_HASH_NAMES = frozenset(("id", "hash", "__hash__", "super", "object", "torch", "nn", "Tensor", "Parameter"))
# Every class has its own of these, or they play no part in computing with an instance.
_BOOKKEEPING = {
    *("__annotations__", "__dict__", "__doc__", "__firstlineno__", "__module__", "__slots__", "__weakref__"),
    *("__static_attributes__", "__init__", "__new__", "__torch_function__", "__repr__", "__str__"),
    *("__deepcopy__", "__reduce_ex__", "__getstate__", "__setstate__", "__slotnames__"),
}


def find_in_mro(cls: type, name: str) -> Any:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), MISSING)


def is_from_torch(thing: object) -> bool:
    return str(getattr(thing, "__module__", "")).partition(".")[0] == "torch"


def _is_users_subclass(cls: type) -> bool:
    return cls is not Tensor and issubclass(cls, Tensor) and not is_from_torch(cls)


def is_traced_class(cls: type) -> bool:
    """Whether we trace this class. Torch keeps its own subclasses, wrappers, and those that the user withholds."""
    return (
        _is_users_subclass(cls)
        and find_in_mro(cls, "__torch_dispatch__") is find_in_mro(Tensor, "__torch_dispatch__")
        and not issubclass(cls, UninitializedTensorMixin)
        and cls not in getattr(config, "nontraceable_tensor_subclasses", ())
    )


def is_users_wrapper(cls: type) -> bool:
    """Whether it is a wrapper subclass that torch can trace, and not one of torch's own."""
    if not _is_users_subclass(cls) or is_traced_class(cls):
        return False
    return hasattr(cls, "__tensor_flatten__") and hasattr(cls, "__tensor_unflatten__")


def wrapper_class_of(node: torch.fx.Node) -> type | None:
    """That of the first of the user's wrappers which the node takes or constructs."""
    made = node.target if isinstance(node.target, type) else getattr(node.target, "wrapper_class", None)
    kinds = (*([made] if isinstance(made, type) else ()), *map(type, tensors_of(*node.all_input_nodes)))
    return next(filter(is_users_wrapper, kinds), None)


def own_names(cls: type) -> set[str]:
    """What the class and its mixins define."""
    return {name for base in cls.__mro__ if base not in TORCH_BASES for name in vars(base)} - _BOOKKEEPING


def overridden_names(cls: type) -> set[str]:
    """The attributes of `Tensor` that mean something else on this class, and its attribute hooks."""
    return {
        name
        for name in own_names(cls)
        if name in ATTRIBUTE_HOOKS or _is_none_of(find_in_mro(Tensor, name), MISSING, find_in_mro(cls, name))
    }


def _is_none_of(member: object, *others: object) -> bool:
    return all(member is not other for other in others)


def has_own_torch_function(cls: type) -> bool:
    return _is_none_of(find_in_mro(cls, "__torch_function__"), NO_DISPATCH, DEFAULT_DISPATCH)


def computes_like_tensor(cls: type) -> bool:
    """Whether torch's operations treat an instance exactly as they treat a plain tensor."""
    return find_in_mro(cls, "__torch_function__") is NO_DISPATCH and not overridden_names(cls)


def hashes_by_identity(cls: type) -> bool:
    """A class that defines `__eq__` must define `__hash__` again, and mostly as `id(self)` or through its base."""
    method = find_in_mro(cls, "__hash__")
    if not isinstance(method, types.FunctionType):
        return method is not None
    names = set(method.__code__.co_names)
    return is_torch_code(method) or (not names.isdisjoint(("id", "__hash__")) and names <= _IDENTITY_HASH_NAMES)


def is_native(member: object) -> bool:
    """Whether a callable found on a class is torch's or Python's own, which we model and do not inline."""
    if isinstance(member, types.FunctionType):
        return id(member) in TENSOR_METHOD_NAMES or member is torch.nn.Parameter.__new__
    return isinstance(member, (types.MethodDescriptorType, types.WrapperDescriptorType, types.BuiltinFunctionType))


def _tensor_method_names() -> dict[int, str]:
    names: dict[int, str] = {}
    for base in Tensor.__mro__[:-1]:
        for name, member in vars(base).items():
            if isinstance(member, (types.MethodDescriptorType, types.WrapperDescriptorType)):
                names[id(member)] = member.__name__
            elif isinstance(member, types.FunctionType) and is_torch_code(member):
                names.setdefault(id(member), name)
    return names


def is_torch_code(function: types.FunctionType) -> bool:
    """`functools.wraps` lends torch's module name to other people's functions, but not its globals."""
    return str(function.__globals__.get("__name__")).partition(".")[0] == "torch"


TENSOR_METHOD_NAMES = _tensor_method_names()


def is_tensor_accessor(function: object) -> bool:
    """`Tensor.shape.__get__` and the like, as `__torch_function__` receives them."""
    if not isinstance(function, types.MethodWrapperType):
        return False
    descriptor = function.__self__
    return isinstance(descriptor, types.GetSetDescriptorType) and descriptor.__objclass__ is torch._C.TensorBase


def is_inert_parameter(cls: type) -> bool:
    """Whether torch's own code takes an instance as it takes a plain parameter, unless it overrides a method."""
    return issubclass(cls, torch.nn.Parameter) and find_in_mro(cls, "__torch_function__") is NO_DISPATCH


def is_view_of_an_instance(value: object) -> bool:
    return type(value) is Tensor and is_traced_class(type(tensor_property(value, "_base")))


def holds_subclass(module: torch.nn.Module) -> bool:
    held = (itertools.chain(m._parameters.values(), m._buffers.values(), vars(m).values()) for m in module.modules())
    kinds = set(map(type, itertools.chain.from_iterable(held)))
    return any(is_traced_class(kind) or is_users_wrapper(kind) for kind in kinds)
