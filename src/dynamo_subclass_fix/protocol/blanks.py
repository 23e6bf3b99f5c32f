"""`empty_like`, `zeros_like`, `new_empty` and `new_zeros`, which keep the class where it can hold the result.

These are rules for the functions. Torch's own kernels use the operators to make room for ordinary numbers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._python_dispatch import _disable_current_modes

from dynamo_subclass_fix.protocol.sharding import with_leaves
from dynamo_subclass_fix.protocol.wrapper import Geometry, Wrapper, assemble, fields_of, kind_of, rewrap, values_of

aten = torch.ops.aten
#: Marks the `.data` of a trainable wrapper, from which older optimisers make their state.
STANDS_FOR_TRAINED = "_dynamo_subclass_fix_trained"
_zero_fields_give_zeros: dict[object, bool] = {}


def _blank(wrapper: Wrapper, make: Callable[..., Tensor], options: dict[str, Any]) -> Any:
    """Naming a dtype asks for a plain tensor."""
    if options.get("dtype") is not None or options.get("layout") not in (None, torch.strided):
        return NotImplemented
    placement = {name: options[name] for name in ("device", "pin_memory") if options.get(name) is not None}
    with torch._C.DisableTorchFunctionSubclass():
        outer = torch.empty_like(Geometry.of(wrapper).on_meta(), memory_format=options.get("memory_format"))
        blank = rewrap(with_leaves([wrapper], lambda leaves: make(leaves[0], **placement)), Geometry.of(outer))
        return blank.requires_grad_() if options.get("requires_grad") else blank


def empty_like(input: Wrapper, **options: Any) -> object:
    """A trainable tensor's is room for a gradient or an optimiser's state, unless it is on its way to a device."""
    if _is_trained(input) and options.get("device") is None:
        return NotImplemented
    return _blank(input, torch.empty_like, options)


def moved_empty(wrapper: Wrapper, **options: Any) -> object:
    """For the operator, which is all that the shard in a DTensor sees of `to_empty`."""
    return NotImplemented if options.get("device") is None else _blank(wrapper, torch.empty_like, options)


def zeros_like(input: Wrapper, **options: Any) -> object:
    if _is_trained(input) or options.get("dtype") is not None or not _can_be_zero(input):
        return NotImplemented
    return _blank(input, torch.zeros_like, options)


def _is_trained(wrapper: Wrapper) -> bool:
    return wrapper.requires_grad or STANDS_FOR_TRAINED in vars(wrapper)


def _can_be_zero(wrapper: Wrapper) -> bool:
    """Whether fields of zeros stand for zeros. It is tried on real ones, so that compiled code has eager's answer."""
    with torch._C.DisableTorchFunction(), _disable_current_modes(), unset_fake_temporarily():
        outer = Geometry.of(wrapper)
        fields = {name: _real_zeros(value) for name, value in fields_of(wrapper).items()}
        if (key := (type(wrapper), *map(kind_of, fields.values()))) not in _zero_fields_give_zeros:
            shape, stride = ([int(length) for length in lengths] for lengths in outer[:2])
            zeros = assemble(type(wrapper), fields, Geometry(shape, stride, outer.dtype))
            _zero_fields_give_zeros[key] = not values_of(zeros).ne(0).any()
        return _zero_fields_give_zeros[key]


def _real_zeros(field: object) -> object:
    if not isinstance(field, Tensor):
        return field
    return with_leaves(
        [field], lambda leaves: torch.zeros(list(map(int, leaves[0].shape)), dtype=leaves[0].dtype, device="cpu")
    )


def _of_its_own_size(like: Callable[..., object], wrapper: Wrapper, *size: Any, **options: Any) -> object:
    given = options.pop("size", size[0] if len(size) == 1 and isinstance(size[0], (tuple, list)) else size)
    if tuple(given) != tuple(wrapper.shape):
        return NotImplemented
    return like(wrapper, memory_format=torch.contiguous_format, **options)


#: For each function, its operator and its rule.
BLANK_RULES: dict[object, tuple[object, Callable[..., object]]] = {
    torch.empty_like: (aten.empty_like.default, empty_like),
    torch.zeros_like: (aten.zeros_like.default, zeros_like),
    Tensor.new_empty: (aten.new_empty.default, functools.partial(_of_its_own_size, empty_like)),
    Tensor.new_zeros: (aten.new_zeros.default, functools.partial(_of_its_own_size, zeros_like)),
}
