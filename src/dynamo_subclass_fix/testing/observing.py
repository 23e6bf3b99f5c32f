"""What can be seen of an instance of any subclass, and how two pictures of it differ."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from dynamo_subclass_fix.protocol.metadata import own_attributes
from dynamo_subclass_fix.testing.programs import attempt
from dynamo_subclass_fix.torch_api.introspection import stored_attributes
from dynamo_subclass_fix.torch_api.schemas import tensors_in
from dynamo_subclass_fix.torch_api.tensors import is_flattenable, is_wrapper_class, storages_of

_TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4, torch.complex64: 1e-4, torch.complex128: 1e-7}
_LOW_PRECISION_TOLERANCE = 4e-2

#: Maps the expression that reaches each part of a value to a copy of that part.
Picture = Mapping[str, object]


def is_wrapper(tensor: Tensor) -> bool:
    return is_wrapper_class(type(tensor))


def unwrapped(tensor: Tensor) -> Tensor:
    """A plain alias of a tensor that has data of its own."""
    with torch._C.DisableTorchFunctionSubclass():
        return Tensor.detach(tensor)


def picture(value: object, path: str = "x") -> Picture:
    return {
        where: unwrapped(part).clone() if isinstance(part, Tensor) else part for where, part in _parts(value, path, ())
    }


def data_of(value: object) -> dict[str, Tensor]:
    """Aliases of all the memory that the value holds."""
    return {where: unwrapped(part) for where, part in _parts(value, "x", ()) if isinstance(part, Tensor)}


def only_data(seen: Picture) -> dict[str, Tensor]:
    return {where: part for where, part in seen.items() if isinstance(part, Tensor)}


def _parts(value: object, path: str, parents: tuple[int, ...]) -> Iterator[tuple[str, object]]:
    if id(value) in parents:
        return
    inside: Mapping[str, object] = {}
    if isinstance(value, Tensor):
        # Torch hands out a Parameter where a plain tensor went in, and the reverse.
        yield f"type({path})", Tensor if type(value) is torch.nn.Parameter else type(value)
        inside = {f".{name}": item for name, item in _state(value).items()}
        if is_wrapper(value):
            yield from ((f"{path}.shape", tuple(value.shape)), (f"{path}.dtype", value.dtype))
        else:
            yield path, value
    elif isinstance(value, Mapping):
        inside = {f"[{key!r}]": item for key, item in value.items()}
    elif isinstance(value, (tuple, list)):
        inside = {f"[{index}]": item for index, item in enumerate(value)}
    elif callable(value) and not isinstance(value, type):
        yield path, getattr(value, "__qualname__", type(value))
    elif not isinstance(value, (type, enum.Enum, type(torch))) and stored_attributes(value):
        yield f"type({path})", type(value)
        inside = {f".{name}": item for name, item in stored_attributes(value).items()}
    elif hasattr(value, "tolist"):
        yield path, value.tolist()
    else:
        has_no_state = type(value).__eq__ is object.__eq__ and type(value).__repr__ is object.__repr__
        yield path, type(value) if has_no_state else value
    for step, item in inside.items():
        yield from _parts(item, path + step, (*parents, id(value)))


def _state(tensor: Any) -> dict[str, object]:
    state = own_attributes(tensor)
    if not is_flattenable(tensor):
        return state
    # What is private and not flattened is taken for a cache.
    names, context = tensor.__tensor_flatten__()
    public = {name: value for name, value in state.items() if not name.startswith("_")}
    return {**public, **{name: getattr(tensor, name) for name in names}, "<flatten context>": context}


def difference(got: Picture, want: Picture, *, exact: bool = True) -> str | None:
    """The first way in which two pictures differ, in words."""
    for where, wanted in want.items():
        if where not in got:
            return f"{where.removeprefix('type(').removesuffix(')')} is missing"
        found = got[where]
        if isinstance(found, Tensor) and isinstance(wanted, Tensor):
            if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
                return f"{where} is {_in_words(found)}, not {_in_words(wanted)}"
            gap = distance(found, wanted)
            if gap > (0 if exact else _tolerance(want, wanted)):
                return f"{where} is off by up to {gap:.3g}"
        elif isinstance(found, Tensor) or isinstance(wanted, Tensor) or not _is_same(found, wanted):
            return f"{where} is {_in_words(found)}, not {_in_words(wanted)}"
    return next((f"{where} has appeared" for where in got if where not in want), None)


def _is_same(found: object, wanted: object) -> bool:
    return found == wanted or (found != found and wanted != wanted)


def _in_words(part: object) -> str:
    if isinstance(part, Tensor):
        return f"a {part.dtype} tensor of shape {tuple(part.shape)}"
    return part.__name__ if isinstance(part, type) else repr(part)


def _as_numbers(tensor: Tensor) -> Tensor:
    tensor = tensor.to_dense() if tensor.layout != torch.strided else tensor
    return tensor.cpu().to(torch.complex128 if tensor.is_complex() else torch.float64)


def distance(first: Tensor, second: Tensor) -> float:
    """The largest difference between two elements. NaNs in the same places are equal."""
    first, second = _as_numbers(first), _as_numbers(second)
    same = (first == second) | (first.isnan() & second.isnan())
    gaps = (first - second).abs().nan_to_num(float("inf")).masked_fill(same, 0)
    return gaps.max().item() if gaps.numel() else 0.0


def magnitude(tensor: Tensor) -> float:
    return _as_numbers(tensor).abs().nan_to_num(0, 0, 0).max().item() if tensor.numel() else 0.0


def _tolerance(whole: Picture, wanted: Tensor) -> float:
    """That of the coarsest dtype in the picture, through which any of its values may have passed."""
    if not (wanted.is_floating_point() or wanted.is_complex()):
        return 0
    inexact = [part.dtype for part in only_data(whole).values() if part.is_floating_point() or part.is_complex()]
    return max(_TOLERANCES.get(dtype, _LOW_PRECISION_TOLERANCE) for dtype in inexact) * max(magnitude(wanted), 1)


class _OperandSpy(TorchDispatchMode):
    """Notes which plain tensors a wrapper passes to `maximum` along with our own."""

    def __init__(self, ours: Tensor) -> None:
        super().__init__()
        self.ours = ours
        self.theirs: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if any(map(is_wrapper, tensors_in(args))):
            return NotImplemented
        if func is torch.ops.aten.maximum.default and args[1] is self.ours:
            self.theirs.append(args[0])
        return func(*args, **(kwargs or {}))


def operands_of(wrapper: Tensor) -> list[Tensor]:
    """The plain tensors that really take part when the wrapper is in an elementwise operator, if it allows one."""
    spy = _OperandSpy(torch.zeros(wrapper.shape, dtype=wrapper.dtype, device=wrapper.device))
    with torch.no_grad(), spy:
        attempt(torch.maximum, wrapper, spy.ours)
    return spy.theirs


def _through_linear(wrapper: Tensor) -> Tensor:
    _, columns = wrapper.shape
    return torch.nn.functional.linear(torch.eye(columns, dtype=wrapper.dtype, device=wrapper.device), wrapper).t()


def content(tensor: Tensor) -> list[Tensor]:
    """Copies of the plain tensors that this one stands for: usually one, and none if no operator shows them."""
    if not is_wrapper(tensor):
        return [unwrapped(tensor).clone()]
    found = operands_of(tensor)
    for read in (lambda x: x.dequantize(), lambda x: x * 1, _through_linear):
        if not found:
            with torch.no_grad():
                result = attempt(read, tensor)
            found = [result] if isinstance(result, Tensor) and not is_wrapper(result) else []
    return [unwrapped(values).clone() for values in found]


def content_difference(got: Tensor, want: Tensor) -> str | None:
    return difference(picture(content(got), "the content"), picture(content(want), "the content"))


def shares_memory(first: Tensor, second: Tensor) -> bool:
    return bool(storages_of(first) & storages_of(second))
