"""The functions of `safetensors.torch` save a `TraceableTensor` as its fields, and put it together again."""

from __future__ import annotations

import collections
import contextvars
import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from dynamo_subclass_fix.patching.seams import Seams

Run = Callable[..., Any]
#: Set by a caller that wants the entries as they are stored.
IS_LOADING_FLAT = contextvars.ContextVar("is loading flat", default=False)


def install(seams: Seams) -> None:
    for name in ("save", "save_file"):
        seams.wrap(safetensors.torch, name, _save, ("tensors",))
    seams.wrap(safetensors.torch, "load", lambda load, data: _unpacked(load(data), "the data"), ("data",))
    seams.wrap(safetensors.torch, "load_file", _load_file, ("filename",))
    seams.wrap(safetensors.torch, "save_model", _save_model, ("model", "filename"))
    seams.wrap(safetensors.torch, "load_model", _load_model, ("model", "filename"))


def flat_files() -> Any:
    """It imports Dynamo, for which a program without wrappers should not wait."""
    from dynamo_subclass_fix.protocol import flat_files

    return flat_files


def has_wrappers(entries: object) -> bool:
    return "dynamo_subclass_fix.protocol" in sys.modules and flat_files().has_wrappers(entries)


def describes_a_wrapper(key: str) -> bool:
    return key.endswith(".__traceable__")


def _save(original: Run, tensors: Mapping[str, Tensor], *args: object, **kwargs: object) -> object:
    return original(flat_files().packed(tensors) if has_wrappers(tensors) else tensors, *args, **kwargs)


def _load_file(original: Run, filename: Any, *args: object, **kwargs: object) -> object:
    flat = original(filename, *args, **kwargs)
    if not any(map(describes_a_wrapper, flat)):
        return flat
    return _unpacked(_Shard(flat, Path(filename), lambda path: original(path, *args, **kwargs)), filename)


def _unpacked(flat: dict[str, Tensor], origin: object) -> dict[str, Tensor]:
    is_wanted = any(map(describes_a_wrapper, flat)) and not IS_LOADING_FLAT.get()
    return flat_files().unpacked(flat, origin) if is_wanted else dict(flat)


class _Shard(dict[str, Tensor]):
    """The entries of one file. `save_pretrained` may have put some of a wrapper's fields into the next."""

    def __init__(self, flat: Mapping[str, Tensor], path: Path, load: Run) -> None:
        super().__init__(flat)
        self._path, self._load = path, load

    def __missing__(self, key: str) -> Tensor:
        for index in self._path.parent.glob("*.safetensors.index.json"):
            homes = json.loads(index.read_bytes())["weight_map"]
            if key in homes and self._path.name in homes.values():
                return self._load(self._path.with_name(homes[key]))[key]
        raise KeyError(key)


class _Flattened:
    """Shows safetensors the model with plain entries alone, so that it finds the tied ones among those."""

    def __init__(self, model: nn.Module, state: dict[str, Tensor]) -> None:
        self._model, self._state = model, state

    def state_dict(self) -> dict[str, Tensor]:
        return self._state

    def load_state_dict(self, state: dict[str, Tensor], strict: bool) -> tuple[list[str], list[str]]:
        return self._model.load_state_dict(state, strict=strict)


def _save_model(original: Run, model: nn.Module, *args: object, **kwargs: object) -> object:
    state = model.state_dict() if "dynamo_subclass_fix.protocol" in sys.modules else None
    return original(_Flattened(model, flat_files().packed(state)) if has_wrappers(state) else model, *args, **kwargs)


def _load_model(original: Run, model: nn.Module, filename: Any, *args: object, **kwargs: object) -> object:
    """A weight that is a wrapper in the file becomes one in the model, which may have been built without any."""
    with safetensors.safe_open(filename, "pt") as file:
        if not any(map(describes_a_wrapper, file.keys())) and not has_wrappers(dict(model.named_parameters())):
            return original(model, filename, *args, **kwargs)
    from dynamo_subclass_fix.protocol.conversion import put_weights, slots_in
    from dynamo_subclass_fix.protocol.wrapper import Wrapper

    stored, before = safetensors.torch.load_file(filename), {key: (at, at.tensor) for key, at in slots_in(model)}
    packed = {key: weight for key, weight in stored.items() if isinstance(weight, Wrapper) and key in before}
    new = {
        key: weight.clone()  # Only the model says which weights are tied.
        for key, weight in packed.items()
        if before[key][1].shape == weight.shape and type(before[key][1]) is not type(weight)
    }
    try:
        put_weights(model, new)
        stand_ins = collections.defaultdict[int, Tensor](lambda: torch.empty(1))
        shown = {
            key: stand_ins[id(value)] if isinstance(value, Wrapper) else value
            for key, value in model.state_dict(keep_vars=True).items()
            if key not in packed
        }
        return original(_Flattened(model, shown), filename, *args, **kwargs)
    except Exception:
        for slot, tensor in before.values():
            slot.table[slot.name] = tensor
        raise
