"""A wrapper's state (its fields and its outer geometry), and the values that it stands for."""

from __future__ import annotations

import contextlib
import inspect
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from dynamo_subclass_fix.protocol.fields import FieldTable
from dynamo_subclass_fix.protocol.metadata import as_text
from dynamo_subclass_fix.protocol.old_releases import is_cut_off_from_inner, tell_parameter_classes_apart
from dynamo_subclass_fix.torch_api.tensors import is_wrapper_class, leaves_of


class Wrapper(Tensor):
    """What the machinery of this package needs of a `TraceableTensor`."""

    _declaration: ClassVar[FieldTable]
    __signature__: ClassVar[inspect.Signature]
    #: The class's own rules by target. Under its name is each composite operator that has a rule.
    _rules: ClassVar[dict[object, Callable[..., object]]]
    #: The class's own declarations of sharding, by dimension.
    _axes: ClassVar[dict[int, Any]]
    #: The author's `dense`, without autograd.
    _compute_dense: ClassVar[Callable[..., Tensor]]
    #: A graph is guarded on these members of the author's class, as on those that the author's code names.
    _read_by_base_class = ("_rules", "_compute_dense", "assign")


tell_parameter_classes_apart(Wrapper)
Subclass = TypeVar("Subclass", bound=Tensor)


class Geometry(NamedTuple):
    shape: Sequence[int]
    stride: Sequence[int]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> Geometry:
        with torch._C.DisableTorchFunctionSubclass():
            return cls(tensor.shape, tensor.stride(), tensor.dtype)

    def on_meta(self) -> Tensor:
        """A tensor without data, to learn what an operator makes of this geometry."""
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta")


_known_geometries: dict[object, Geometry] = {}
_MOST_KNOWN_GEOMETRIES = 4096


def fields_of(wrapper: Wrapper) -> dict[str, object]:
    return {name: getattr(wrapper, name) for name in wrapper._declaration.fields}


def inner_tensors(wrapper: Wrapper) -> dict[str, Tensor]:
    return {name: inner for name in wrapper._declaration.tensors if (inner := getattr(wrapper, name)) is not None}


def metadata_of(wrapper: Wrapper) -> tuple[tuple[str, object], ...]:
    """The fields that are not tensors, which includes the optional tensors that are absent."""
    return tuple((name, value) for name, value in fields_of(wrapper).items() if not isinstance(value, Tensor))


def is_real(tensor: Tensor) -> bool:
    """False while a compiler traces it."""
    return not any(is_wrapper_class(type(leaf)) for leaf in leaves_of(tensor))


def unique_hash(wrapper: Tensor) -> str:
    """For AOTAutograd's disk cache, which must never hit: no key could cover all that a wrapper's code reads.

    Inductor's own cache is keyed on the final graph, and still serves.
    """
    return uuid.uuid4().hex


def is_outer_size_usable(size: Sequence[int] | None, stride: Sequence[int] | None, inner: Iterable[Tensor]) -> bool:
    """Whether `__tensor_unflatten__` can take the size that torch gives it. One caller gives none."""
    if size is None or not is_cut_off_from_inner(size, stride):
        return size is not None
    is_recording_a_graph = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    return not is_recording_a_graph and not all(map(is_real, inner))


def assemble(cls: type[Subclass], fields: Mapping[str, object], geometry: Geometry) -> Subclass:
    """An instance with these attributes and this geometry, neither of which is checked."""
    devices = [value.device for value in fields.values() if isinstance(value, Tensor)]
    # A scalar on the CPU may go with tensors on an accelerator.
    device = next((device for device in devices if device.type != "cpu"), devices[0])
    wrapper = Tensor._make_wrapper_subclass(  # type: ignore[attr-defined]
        cls, geometry.shape, strides=geometry.stride, dtype=geometry.dtype, device=device
    )
    for name, value in fields.items():
        object.__setattr__(wrapper, name, value)
    return wrapper


def rewrap(wrapper: Wrapper, geometry: Geometry | None = None, /, **changed: object) -> Wrapper:
    """Another wrapper with the same class, fields and geometry, except as given."""
    return assemble(type(wrapper), {**fields_of(wrapper), **changed}, geometry or Geometry.of(wrapper))


def build(cls: type[Wrapper], fields: Mapping[str, object], dtype: torch.dtype | None = None) -> Wrapper:
    """An instance whose geometry is that of its `dense()`, which runs once for each kind of real instance."""
    inner = [value for value in fields.values() if isinstance(value, Tensor)]
    # What a `dense()` that reads `self.shape` or `self.dtype` sees at this point.
    floating = next((tensor.dtype for tensor in inner if tensor.is_floating_point()), torch.get_default_dtype())
    guess = Geometry.of(inner[0])._replace(dtype=dtype or floating)
    key = (cls, guess.dtype, *map(kind_of, fields.values())) if all(map(is_real, inner)) else None
    geometry = _known_geometries.get(key)
    if geometry is None:
        with torch._C._DisableAutocast():
            geometry = Geometry.of(_run_dense(assemble(cls, fields, guess)))
        if key is not None:
            if len(_known_geometries) >= _MOST_KNOWN_GEOMETRIES:
                _known_geometries.clear()
            _known_geometries[key] = geometry
    return assemble(cls, fields, geometry._replace(dtype=dtype or geometry.dtype))


def kind_of(value: object) -> object:
    return (type(value), *Geometry.of(value)) if isinstance(value, Tensor) else as_text(value)


def _run_dense(wrapper: Wrapper) -> Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        with torch.no_grad() if wrapper.requires_grad else contextlib.nullcontext():
            values = wrapper._compute_dense()
        if values is wrapper or not isinstance(values, Tensor):
            got = "itself" if values is wrapper else type(values).__name__
            raise TypeError(f"{type(wrapper).__name__}.dense() must return a tensor made from its fields, not {got}")
        return values


def values_of(wrapper: Wrapper) -> Tensor:
    """What the wrapper stands for, outside autograd. It may be an inner tensor, so it must not be written."""
    values, outer = _run_dense(wrapper), Geometry.of(wrapper)
    if values.shape != outer.shape:
        raise RuntimeError(
            f"{type(wrapper).__name__}.dense() has shape {tuple(values.shape)}, but the tensor has shape "
            f"{tuple(outer.shape)}. The shape must follow from the metadata and the shapes of the inner tensors; "
            "to change those, make a new tensor with replace()."
        )
    return values if values.dtype == outer.dtype else values.to(outer.dtype)


def laid_out(values: Tensor, wrapper: Wrapper) -> Tensor:
    """The values with the wrapper's strides, on which torch relies when it chooses between a view and a copy."""
    outer = Geometry.of(wrapper)
    steps = [(have, want) for have, want, length in zip(values.stride(), outer.stride, outer.shape) if length > 1]
    if all(have == want for have, want in steps) or any(want == 0 for _, want in steps):
        return values
    return values.new_empty_strided(outer.shape, outer.stride).copy_(values)
