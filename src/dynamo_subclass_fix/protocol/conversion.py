"""Putting other tensors in the place of a model's weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

Model = TypeVar("Model", bound=nn.Module)


class WeightSlot(NamedTuple):
    """Where a model holds a parameter or a buffer."""

    module: nn.Module
    name: str
    table: dict[str, Tensor]

    @property
    def tensor(self) -> Tensor:
        return self.table[self.name]


def slots_in(model: nn.Module) -> Iterator[tuple[str, WeightSlot]]:
    """Each under its key in the state dict. A tied weight has several."""
    for path, module in model.named_modules(remove_duplicate=False):
        for table in (module._parameters, module._buffers):
            for name in (name for name, tensor in table.items() if tensor is not None):
                yield f"{path}.{name}".lstrip("."), WeightSlot(module, name, table)


def replace_weights(model: nn.Module, new: Mapping[int, Tensor]) -> None:
    """`new` has the replacements by the id of the old tensor, so that weights which were tied still are."""
    slots = defaultdict[int, list[WeightSlot]](list)
    for _, slot in slots_in(model):
        slots[id(slot.tensor)].append(slot)
    for key, tensor in new.items():
        is_parameter = isinstance(tensor, nn.Parameter) or not isinstance(slots[key][0].tensor, nn.Parameter)
        tensor = tensor if is_parameter else nn.Parameter(tensor, tensor.requires_grad)
        for slot in slots[key]:
            slot.table[slot.name] = tensor


def put_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Put each in the place of the model's tensor with that key, on its device and in its dtype."""
    slots, new = dict(slots_in(model)), {}
    converted: dict[int, Tensor] = {}
    for key, weight in weights.items():
        old = slots[key].tensor
        if id(weight) not in converted:
            dtype = old.dtype if old.is_floating_point() and weight.is_floating_point() else weight.dtype
            moved = weight.to(weight.device if old.is_meta else old.device, dtype)
            converted[id(weight)] = nn.Parameter(moved, False) if isinstance(old, nn.Parameter) else moved
        new[id(old)] = converted[id(weight)]
    replace_weights(model, new)


def convert_weights(
    model: Model, factory: Callable[[Tensor], Tensor], select: Callable[[nn.Module, str], bool] | None = None
) -> Model:
    """Replace the `weight` of each chosen module by `factory(weight)`, in place, and return the model.

    `select(module, name)` chooses the modules; by default, every `nn.Linear`. Tied weights stay tied. The new weights
    are frozen unless the factory's result requires grad. If the factory raises, the model is left as it was.
    """
    if not isinstance(model, nn.Module) or not callable(factory):
        raise TypeError("convert_weights takes a module, and a function from a tensor to a tensor")
    new: dict[int, Tensor] = {}
    for name, module in model.named_modules():
        if not (isinstance(module, nn.Linear) if select is None else select(module, name)):
            continue
        weight, label = module._parameters.get("weight"), f"{name}.weight".lstrip(".")
        if weight is None:
            raise ValueError(f"`{label}` is chosen, but that {type(module).__name__} has no such parameter")
        if type(weight) is not nn.Parameter:
            raise ValueError(f"`{label}` is a {type(weight).__name__} already. Leave it out with `select`.")
        if id(weight) not in new:
            new[id(weight)] = _converted(weight, factory, label)
    if not new:
        raise ValueError(f"No module of this {type(model).__name__} is chosen. Say which with `select(module, name)`.")
    replace_weights(model, new)
    return model


def _converted(weight: Tensor, factory: Callable[[Tensor], Tensor], label: str) -> Tensor:
    try:
        with torch.no_grad():
            result = factory(weight.detach())
    except Exception as error:
        raise ValueError(f"The factory fails on `{label}`, of shape {tuple(weight.shape)}: {error}") from error
    if not isinstance(result, Tensor):
        raise TypeError(f"For `{label}` the factory must return a tensor, not {type(result).__name__}")
    if hasattr(result, "__tensor_flatten__") and result.shape != weight.shape:  # A plain subclass may be packed.
        raise ValueError(f"For `{label}` the factory gives the shape {tuple(result.shape)}, not {tuple(weight.shape)}")
    return result
