"""What kind of tensor this is, what it is stored in, and what its fake tells. Torch has no public way to ask."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch._dynamo
from torch import Tensor
from torch.utils._pytree import tree_flatten

from dynamo_subclass_fix.torch_api.release import RELEASE

_requires_grad = vars(torch._C.TensorBase)["requires_grad"].__get__


def is_wrapper_class(cls: type[Tensor]) -> bool:
    return cls.__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_flattenable(tensor: Tensor) -> bool:
    return hasattr(type(tensor), "__tensor_flatten__") and hasattr(type(tensor), "__tensor_unflatten__")


def inner_names(wrapper: Any) -> list[str]:
    return wrapper.__tensor_flatten__()[0]


def metadata_of(wrapper: Any) -> object:
    return wrapper.__tensor_flatten__()[1]


def leaves_of(tensor: Tensor) -> Iterator[Tensor]:
    """The innermost tensors, through wrappers of any kind."""
    if is_flattenable(tensor):
        for name in inner_names(tensor):
            if isinstance(inner := getattr(tensor, name), Tensor):
                yield from leaves_of(inner)
    else:
        yield tensor


def storages_of(tensor: Tensor) -> set[int]:
    """Numbers that tensors have in common if they share memory. Unlike addresses, fake tensors have them too."""
    with torch._C.DisableTorchFunctionSubclass():
        leaves = (leaf for leaf in map(_beneath_transforms, leaves_of(tensor)) if leaf.layout is torch.strided)
        return {leaf.untyped_storage()._cdata for leaf in leaves}


def _beneath_transforms(tensor: Tensor) -> Tensor:
    while torch._C._functorch.is_batchedtensor(tensor) or torch._C._functorch.is_gradtrackingtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def origin_of_view(tensor: Tensor) -> str | None:
    """The name of its `CreationMeta`, by which autograd judges a write. None if it is no view."""
    return torch._C._autograd._get_creation_meta(tensor).name if Tensor._is_view(tensor) else None


def is_no_grad_view(tensor: Tensor) -> bool:
    """Whether it is a view that was made with grad mode off, or a view of such a view."""
    return origin_of_view(tensor) in ("NO_GRAD_MODE", "INFERENCE_MODE")


def is_stale(tensor: Tensor) -> bool:
    """Whether autograd refuses to use this view, as its memory has been written since it was made."""
    try:
        tensor_property(tensor, "grad_fn")
    except RuntimeError:
        return True
    return False


def is_view_with_fixed_history(tensor: Tensor) -> bool:
    """Whether autograd refuses to record a write to this view."""
    with torch._C.DisableTorchFunction():
        return origin_of_view(tensor) not in (None, "DEFAULT") and tensor_property(tensor, "requires_grad")


def bytes_of(tensor: Tensor) -> Tensor:
    """For comparing values exactly, NaNs included."""
    return tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)


def has_values_of(old: Tensor, now: Tensor) -> bool:
    if now.is_meta or (old.device == now.device and Tensor.is_set_to(old, now)):
        return True
    return old.dtype == now.dtype and torch.equal(*(bytes_of(each.to(old.device)) for each in (old, now)))


def plain_leaf(tensor: Tensor) -> Tensor:
    """A detached alias. It requires grad as before, without which AOTAutograd would not refuse a double backward."""
    return Tensor._make_subclass(Tensor, tensor, _requires_grad(tensor) and not Tensor.is_inference(tensor))


def tensors_of(*nodes: torch.fx.Node) -> list[Tensor]:
    values = [node.meta.get("example_value") for node in nodes]
    if not all(value is None or isinstance(value, Tensor) for value in values):
        values = tree_flatten(values)[0]
    return [value for value in values if isinstance(value, Tensor)]


def memory_of(*nodes: torch.fx.Node) -> set[int]:
    return set().union(*map(storages_of, tensors_of(*nodes)))


def times_written(node: torch.fx.Node) -> int | None:
    """None if it is no tensor or counts no writes, as before 2.8 one that was made in inference mode."""
    fake = node.meta.get("example_value")
    with torch._C.DisableTorchFunction():
        return fake._version if isinstance(fake, Tensor) and not fake.is_inference() else None


def is_trained_inference_tensor(tensor: Tensor) -> bool:
    """Autograd records some steps on it, and none on an alias of it."""
    with torch._C.DisableTorchFunction():
        return Tensor.is_inference(tensor) and bool(tensor_property(tensor, "requires_grad"))


def has_lost_its_version(tensor: Tensor) -> bool:
    """An inference tensor that is given ordinary data is none any more, yet has no counter, and so can have no view."""
    with torch._C.DisableTorchFunction():
        if Tensor.is_inference(tensor):
            return False
    try:
        tensor_property(tensor, "_version")
    except RuntimeError:
        return True
    return False


def counters_of(tensor: Tensor) -> list[Tensor]:
    """Those with a `_version` of their own: the tensor and, if it is a wrapper, its innermost ones."""
    return [tensor, *leaves_of(tensor)] if is_flattenable(tensor) else [tensor]


def base_of(tensor: Tensor) -> Tensor:
    with torch._C.DisableTorchFunction():
        return tensor if tensor._base is None else tensor._base


@contextlib.contextmanager
def counting_the_write(node: torch.fx.Node) -> Iterator[None]:
    """Older releases put `tensor[index] = value` into the graph without running it on the fake tensor."""
    before = times_written(node)
    yield
    if before is not None and times_written(node) == before:
        torch.autograd.graph.increment_version(node.meta["example_value"])


def is_autograd_recording() -> bool:
    """Inside `__torch_dispatch__` gradients may be enabled, but autograd has already recorded the operator."""
    below_autograd = torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutogradFunctionality)
    return torch.is_grad_enabled() and not below_autograd


def unflatten_wrapper(cls: Any, inner: Mapping[str, object], context: object, size: object, stride: object) -> Tensor:
    geometry = (size, stride) if RELEASE >= (2, 3) else ()
    return cls.__tensor_unflatten__(inner, context, *geometry)


def tensor_property(tensor: Tensor, name: str) -> Any:
    """A property of Tensor's, whatever the class makes of it."""
    with torch._C.DisableTorchFunction():
        return getattr(Tensor, name).__get__(tensor)


def is_trained_leaf(tensor: Tensor) -> bool:
    return tensor_property(tensor, "requires_grad") and not has_history(tensor)


def has_history(tensor: Tensor) -> bool:
    """Whether autograd has recorded the operation that made it."""
    try:
        return tensor_property(tensor, "grad_fn") is not None
    except RuntimeError:  # It is stale.
        with torch._C.DisableTorchFunction():
            return not is_no_grad_view(tensor)
