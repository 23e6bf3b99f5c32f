"""`save_pretrained` stores a `TraceableTensor` as its fields, and `from_pretrained` puts it back into the model."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import safetensors
from torch import Tensor, nn
from transformers.modeling_utils import PreTrainedModel

from dynamo_subclass_fix.fixes.traceable_tensor.safetensors_files import (
    IS_LOADING_FLAT,
    describes_a_wrapper,
    flat_files,
    has_wrappers,
)
from dynamo_subclass_fix.patching.seams import Seams

Run = Callable[..., Any]
#: What the present `from_pretrained` has left to do once transformers has finished with the model.
_LAST_STEPS: contextvars.ContextVar[contextlib.ExitStack | None] = contextvars.ContextVar("last steps", default=None)


def install(seams: Seams) -> None:
    seams.wrap(PreTrainedModel, "save_pretrained", functools.partial(_save, seams), ("self", "save_directory"))
    seams.wrap(PreTrainedModel, "from_pretrained", _from_pretrained)
    seams.wrap(PreTrainedModel, "_load_pretrained_model", _load)


def _save(seams: Seams, original: Run, self: PreTrainedModel, *args: Any, **kwargs: Any) -> object:
    if "dynamo_subclass_fix.protocol" not in sys.modules:
        return original(self, *args, **kwargs)
    signature = inspect.signature(PreTrainedModel.save_pretrained)
    call = signature.bind(self, *args, **kwargs)
    state = call.arguments.get("state_dict")
    state = self.state_dict(keep_vars=True) if state is None else state
    if not has_wrappers(state) or getattr(self, "_hf_peft_config_loaded", False):
        return original(self, *args, **kwargs)
    if not call.arguments.get("safe_serialization", True):
        raise ValueError("dynamo_subclass_fix: a model with a TraceableTensor needs `safe_serialization=True`")
    seams.count_use()
    call.arguments["state_dict"] = {key: value.detach() for key, value in flat_files().packed(state).items()}
    if "save_original_format" in signature.parameters:  # It would rename and split the fields as if they were weights.
        call.arguments["save_original_format"] = False
    return original(*call.args, **call.kwargs)


def _from_pretrained(original: Run, *args: object, **kwargs: object) -> object:
    with contextlib.ExitStack() as steps:
        steps.callback(IS_LOADING_FLAT.reset, IS_LOADING_FLAT.set(True))
        steps.callback(_LAST_STEPS.reset, _LAST_STEPS.set(steps))
        return original(*args, **kwargs)


class _Files(Mapping[str, Tensor]):
    """Reads an entry when it is asked for."""

    def __init__(self, paths: list[str], steps: contextlib.ExitStack) -> None:
        files = [steps.enter_context(safetensors.safe_open(path, "pt")) for path in paths]
        self._homes = {key: file for file in files for key in list(file.keys())}

    def __getitem__(self, key: str) -> Tensor:
        return self._homes[key].get_tensor(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)


def _load(original: Run, *args: Any, **kwargs: Any) -> object:
    """The arguments differ between releases, but the model and its files are always among them."""
    given, steps = [*args, *kwargs.values()], _LAST_STEPS.get()
    names = (item for value in given for item in (value if isinstance(value, list) else [value]))
    paths = [name for name in names if isinstance(name, str) and name.endswith(".safetensors") and os.path.isfile(name)]
    with contextlib.ExitStack() as reading:
        files = _Files(list(dict.fromkeys(paths)), reading)
        if steps is not None and any(map(describes_a_wrapper, files)):
            model = next(value for value in given if isinstance(value, nn.Module))
            stored, used = flat_files().wrappers_in(files, os.path.dirname(paths[0]))
            _make_room(model, stored, used, steps)
    return original(*args, **kwargs)


def _make_room(model: Any, stored: Mapping[str, Tensor], used: set[str], steps: contextlib.ExitStack) -> None:
    """Transformers will find these weights missing and initialise them, so meanwhile they have no columns."""
    from dynamo_subclass_fix.protocol.conversion import put_weights, replace_weights, slots_in

    slots, prefix = dict(slots_in(model)), f"{model.base_model_prefix}."
    spellings = ((name, weight) for key, weight in stored.items() for name in (key.removeprefix(prefix), prefix + key))
    weights = {name: weight for name, weight in (*spellings, *stored.items()) if name in slots}
    for name, weight in weights.items():
        if slots[name].tensor.shape != weight.shape:
            shapes = f"{tuple(weight.shape)} in the files, and {tuple(slots[name].tensor.shape)} in the model"
            raise ValueError(f"dynamo_subclass_fix: `{name}` has the shape {shapes}")
    old = [slots[name].tensor for name in weights]
    replace_weights(model, {id(each): each.new_empty((*each.shape[:-1], 0), device="cpu") for each in old})
    if ties := getattr(model, "all_tied_weights_keys", None):  # It would call a missing pair corrupted.
        steps.callback(setattr, model, "all_tied_weights_keys", ties)
        model.all_tied_weights_keys = {name: source for name, source in ties.items() if name not in weights}
    placed = set(map(id, weights.values()))
    spare = {key + flat_files().SUFFIX for key, weight in stored.items() if id(weight) not in placed}
    for kind, keys in (("missing", weights), ("unexpected", used - spare)):
        attribute = f"_keys_to_ignore_on_load_{kind}"
        before = getattr(model, attribute)
        patterns = [*(before or ()), *(f"(?:^|\\.){re.escape(key.removeprefix(prefix))}$" for key in keys)]
        _set_for_now(model, attribute, patterns, steps)
    steps.callback(put_weights, model, weights)
    steps.callback(_refuse_offloading, model, list(weights))


def _refuse_offloading(model: Any, names: list[str]) -> None:
    """accelerate would look for these weights in its own folder, at the first call."""
    for module, device in getattr(model, "hf_device_map", {}).items():
        if device == "disk" and any(not module or f"{name}.".startswith(f"{module}.") for name in names):
            raise ValueError(f'dynamo_subclass_fix: `{module}` has a TraceableTensor, which cannot stay on "disk"')


def _set_for_now(model: Any, attribute: str, patterns: list[str], steps: contextlib.ExitStack) -> None:
    """Newer releases keep a set on the model, and older ones a list on its class."""
    owner = model if attribute in vars(model) else type(model)
    if attribute in vars(owner):
        steps.callback(setattr, owner, attribute, vars(owner)[attribute])
    else:
        steps.callback(delattr, owner, attribute)
    setattr(owner, attribute, set(patterns) if owner is model else patterns)
