"""The base class that authors see."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from dynamo_subclass_fix.protocol import (
    adoption,
    checkpoints,
    dispatch,
    distributed,
    old_releases,
    rules,
    sharding,
    wrapper,
)
from dynamo_subclass_fix.protocol.fallback import refuse_passing_views
from dynamo_subclass_fix.protocol.fields import FieldTable, declare
from dynamo_subclass_fix.protocol.gradients import construct, differentiable_dense
from dynamo_subclass_fix.protocol.metadata import as_text
from dynamo_subclass_fix.protocol.wrapper import Geometry, Wrapper, fields_of, inner_tensors, metadata_of, unique_hash
from dynamo_subclass_fix.torch_api.introspection import stored_attributes
from dynamo_subclass_fix.torch_api.schemas import Args, Kwargs, OperatorCall

Self = TypeVar("Self", bound="TraceableTensor")
Function = TypeVar("Function", bound=Callable[..., object])
Foreign = TypeVar("Foreign", bound=type)
#: A type checker would accept any call of a constructor that has torch's own decorator, which is not annotated.
_untraced: Callable[[Function], Function] = torch._dynamo.disable

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(eq_default: bool) -> Callable[[type], type]:
        return lambda cls: cls


@dataclass_transform(eq_default=False)
class TraceableTensor(Wrapper):
    """A tensor that is stored as other tensors, and compiles.

    Annotate the fields, as in a dataclass, and define `dense()`. Those annotated `torch.Tensor` or
    `Optional[torch.Tensor]` are the inner tensors; the rest are metadata, on which compiled code is specialised.
    To allow writes, also define `assign(self, values)`, which stores new dense values in the inner tensors.
    """

    _declaration = FieldTable("TraceableTensor", {})

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        for method in ("__new__", "__init__", "__post_init__"):
            if method in vars(cls):
                raise TypeError(
                    f"{cls.__name__}.{method} would be skipped whenever torch rebuilds the tensor from its fields. "
                    "Put the work in a classmethod that calls the constructor."
                )
        statement = sys._getframe(1)
        while statement.f_back and statement.f_code.co_name == "__init_subclass__":
            statement = statement.f_back
        cls._declaration = declare(cls, TraceableTensor, {**statement.f_globals, **statement.f_locals})
        if "assign" in cls._declaration.fields:
            raise TypeError(f"The field {cls.__name__}.assign has the name of the method that stores values")
        cls._rules, cls._axes, cls.__signature__ = {}, {}, cls._declaration.signature
        cls._compute_dense = getattr(cls.dense, "_as_written", cls.dense)
        # One that is inherited stays where it is: a copy here would hide a sibling's from a class derived from both.
        if cls.dense is cls._compute_dense and cls.dense is not TraceableTensor.dense:
            cls.dense = _seen_by_autograd(cls.dense)  # type: ignore[method-assign]
        old_releases.allow_loading(cls)
        for kind in (kind for field in cls._declaration.fields.values() for kind in field.stored_types):
            checkpoints.allow_type(kind)
        old_releases.allow_construction_in_graph(cls)

    @staticmethod
    @_untraced
    def __new__(cls: type[Self], *args: object, **kwargs: object) -> Self:
        if "__dataclass_fields__" in vars(cls):
            raise TypeError(f"Remove @dataclass from {cls.__name__}: it replaces the tensor's `==` and its hash")
        fields = cls._declaration.bind(args, kwargs)
        refuse_passing_views(*fields.values())
        return construct(cls, fields)

    def __init__(self, *args: object, **kwargs: object) -> None:
        """Everything is done by `__new__`."""

    def dense(self) -> Tensor:
        """The plain tensor that this one stands for. Its shape, strides and dtype become this tensor's."""
        raise NotImplementedError(f"{type(self).__name__} must define dense(), the plain tensor that it stands for")

    def replace(self: Self, **fields: object) -> Self:
        """A new tensor of this class with the given fields changed and the others shared."""
        return type(self)(**{**fields_of(self), **fields})

    @classmethod
    def implements(cls, *targets: Callable[..., object]) -> Callable[[Function], Function]:
        """Decorate the rule for these torch functions or aten operators.

        It is called with the target's own arguments, whichever of them is of this class or a subclass. Returning
        `NotImplemented` passes the call on to the rule of a base class, and at last to `dense()`.
        """
        _check_targets(cls, "implements", targets)
        for target in targets:
            if not rules.overloads_of(target) and not _can_be_overridden(target):
                raise TypeError(f"{target!r} is neither an operator nor a function that a tensor can override")

        def register(rule: Function) -> Function:
            if not callable(rule):
                raise TypeError(f"A rule must be callable, not {rule!r}")
            for target in targets:
                rules.add_rule(cls, target, rule)
            return rule

        return register

    @classmethod
    def apply_to_inner(cls, *operators: Callable[..., object], fields: Sequence[str] | None = None) -> None:
        """Apply these aten operators to the inner tensors, or to the named ones, and keep the wrapper."""
        _check_targets(cls, "apply_to_inner", operators)
        names = None if fields is None else (fields,) if isinstance(fields, str) else tuple(fields)
        if names is not None and not (names and set(names) <= set(cls._declaration.tensors)):
            raise ValueError(f"fields={fields!r}: choose among {cls.__name__}'s tensors, {cls._declaration.tensors}")
        for target in operators:
            if not rules.overloads_of(target):
                raise TypeError(f"apply_to_inner takes operators such as torch.ops.aten.t, not {target!r}")
        for operator in (overload for target in operators for overload in rules.overloads_of(target)):
            rules.add_rule(cls, operator, rules.InnerRule(cls, operator, names))

    @classmethod
    def shard_along(cls, dim: int, fields: Mapping[str, int], *, granularity: int | Callable[[Any], int] = 1) -> None:
        """Let `torch.distributed` shard this class along `dim`: 0 for the rows, 1 for the columns.

        `fields` gives, for each field that follows that dimension, its own dimension that does. Every shard has the
        other fields whole. Shards start at multiples of `granularity`, which may be a function of the tensor.
        """
        _check_targets(cls, "shard_along", [dim])
        sharding.declare_axis(cls, dim, fields, granularity)

    @staticmethod
    def adopt(foreign: Foreign, *, ignore: Sequence[str] = ()) -> Foreign:
        """Give the flatten protocol to a wrapper subclass that lacks it, and return that class.

        An instance's tensor attributes become its inner tensors and the rest its metadata. Attributes named in
        `ignore`, such as caches, are None in the instances that torch rebuilds.
        """
        adoption.adopt(foreign, ignore)
        return foreign

    @classmethod
    @torch._dynamo.disable
    def __torch_function__(cls, func: rules.Rule, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        return dispatch.call_function(func, types, args, kwargs or {})

    @classmethod
    @torch._dynamo.disable
    def __torch_dispatch__(cls, func: Any, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None) -> Any:
        return dispatch.call_operator(OperatorCall(func, args, kwargs or {}), types)

    def __tensor_flatten__(self) -> tuple[list[str], object]:
        with torch._C.DisableTorchFunctionSubclass():
            context = (self.dtype, metadata_of(self))
        return old_releases.flattened_names(list(inner_tensors(self))), context

    @classmethod
    def __tensor_unflatten__(cls, inner: Any, context: Any, outer_size: Any = None, outer_stride: Any = None) -> Tensor:
        dtype, metadata = context
        given = {**dict(metadata), **inner}
        fields = {name: given[name] for name in cls._declaration.fields}
        if wrapper.is_outer_size_usable(outer_size, outer_stride, inner.values()):
            return wrapper.assemble(cls, fields, Geometry(outer_size, outer_stride, dtype))
        return wrapper.build(cls, fields, dtype)

    @property
    def _metadata_as_text(self) -> str:
        return as_text(metadata_of(self))

    def __coerce_tangent_metadata__(self) -> Tensor:
        """Torch compiles the backward pass for a guess at each gradient's class. Ours are dense."""
        return old_releases.as_plain_tangent(differentiable_dense(self))

    def __coerce_same_metadata_as_tangent__(self, expected_metadata: object, expected_type: object = None) -> object:
        return differentiable_dense(self) if expected_type is Tensor else None

    def fsdp_pre_all_gather(
        self, mesh: object, outer_size: Any = None, outer_stride: Any = None, module: Any = None, mp_policy: Any = None
    ) -> tuple[list[Tensor], object]:
        return distributed.before_all_gather(self, mesh, outer_size, getattr(mp_policy, "param_dtype", None))

    def fsdp_post_all_gather(
        self, outputs: Sequence[Tensor], metadata: object, param_dtype: torch.dtype, *, out: Tensor | None = None
    ) -> object:
        return distributed.after_all_gather(outputs, metadata, out)

    _stable_hash_for_caching = unique_hash

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return checkpoints.stored_form(self)

    def __deepcopy__(self, memo: dict[int, object]) -> Wrapper:
        if not self.is_leaf:
            raise RuntimeError("Only graph leaves support deepcopy; call detach() first")
        duplicate = wrapper.rewrap(self, **copy.deepcopy(fields_of(self), memo))
        memo[id(self)] = duplicate
        for name, value in stored_attributes(self).items():
            setattr(duplicate, name, copy.deepcopy(value, memo))
        duplicate.requires_grad_(self.requires_grad)
        duplicate.grad = copy.deepcopy(self.grad, memo)
        return duplicate

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        parts = [f"shape={tuple(self.shape)}", f"dtype={self.dtype}"]
        parts += [f"device='{self.device}'"] if self.device.type != "cpu" else []
        parts += ["requires_grad=True"] if self.requires_grad else []
        parts += [f"{name}={rules.summary(value)}" for name, value in fields_of(self).items()]
        return f"{type(self).__name__}({', '.join(parts)})"


def _seen_by_autograd(compute: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The `dense` that callers get: gradients flow through it to the wrapper."""

    @functools.wraps(compute)
    def dense(self: TraceableTensor) -> Tensor:
        if type(self).dense is not dense:  # Called through super().
            return compute(self)
        return differentiable_dense(self)

    dense._as_written = compute  # type: ignore[attr-defined]
    return dense


def _check_targets(cls: type, method: str, targets: Sequence[object]) -> None:
    if cls is TraceableTensor:
        raise TypeError(f"Call {method} on your own subclass, not on TraceableTensor")
    if not targets:
        raise TypeError(f"{cls.__name__}.{method} needs at least one target")


def _can_be_overridden(target: object) -> bool:
    """False for what is passed by mistake: a name, a module class, or the rule itself."""
    code = getattr(target, "__code__", None)
    if code is not None and not (target.__module__ or "").startswith("torch."):
        return hasattr(target, "__wrapped__") or "handle_torch_function" in code.co_names
    return callable(target) and not isinstance(target, type)
