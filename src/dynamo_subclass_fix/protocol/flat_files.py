"""A state dict with wrappers as one of plain tensors alone, which is all that a safetensors file holds.

The wrapper `w` becomes the entries `w.codes`, `w.scale` and so on, and `w.__traceable__`: its description, as the bytes
of a JSON text. Nothing is in the file's header, so a library may spread the entries over several files.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dynamo_subclass_fix.protocol import checkpoints
from dynamo_subclass_fix.protocol.json_metadata import decode, encode
from dynamo_subclass_fix.protocol.metadata import own_attributes
from dynamo_subclass_fix.protocol.wrapper import Geometry, Wrapper, fields_of, inner_tensors
from dynamo_subclass_fix.torch_api.introspection import subclasses_of
from dynamo_subclass_fix.torch_api.tensors import storages_of

FORMAT = 1
SUFFIX = ".__traceable__"


class _Packer:
    def __init__(self, entries: Mapping[str, Tensor]) -> None:
        self.flat = {key: value for key, value in entries.items() if not isinstance(value, Wrapper)}
        self._taken = set(entries)
        self._memory = set().union(*(storages_of(each) for each in self.flat.values() if isinstance(each, Tensor)))
        #: The key of each inner tensor so far, by where it lies. So tied weights and shared tables are stored once.
        self._keys: dict[object, str] = {}

    def add(self, key: str, wrapper: Wrapper) -> None:
        text = json.dumps({"format": FORMAT, **self._describe(key, wrapper)})
        self._put(key + SUFFIX, torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8))

    def _describe(self, key: str, wrapper: Wrapper) -> dict[str, object]:
        inner, fields, classes = inner_tensors(wrapper), fields_of(wrapper), _classes_in_fields(type(wrapper))
        others = {name: value for name, value in own_attributes(wrapper).items() if name not in fields}
        metadata, attributes = (
            {name: encode(value, classes, f"`{key}.{name}`") for name, value in values.items() if name not in inner}
            for values in (fields, others)
        )
        return {
            "class": _name_of(type(wrapper)),
            "geometry": encode(tuple(Geometry.of(wrapper)), {}, key),
            "tensors": {name: self._store(f"{key}.{name}", tensor) for name, tensor in inner.items()},
            "metadata": metadata,
            "attributes": attributes,
        }

    def _store(self, key: str, tensor: Tensor) -> object:
        if isinstance(tensor, Wrapper):
            return self._describe(key, tensor)
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_meta:
            what = "on the meta device" if tensor.is_meta else f"a {type(tensor).__name__}"
            raise TypeError(f"dynamo_subclass_fix: `{key}` is {what}, which a safetensors file cannot hold")
        memory = storages_of(tensor)
        place = (*memory, tensor.storage_offset(), *Geometry.of(tensor))
        if place not in self._keys:
            fills_its_storage = tensor.untyped_storage().nbytes() == tensor.nbytes and tensor.is_contiguous()
            is_own = fills_its_storage and not memory & self._memory
            self._put(key, tensor.detach() if is_own else tensor.detach().clone(memory_format=torch.contiguous_format))
            self._keys[place] = key
            self._memory |= memory
        return self._keys[place]

    def _put(self, key: str, tensor: Tensor) -> None:
        if key in self._taken:
            raise ValueError(f"dynamo_subclass_fix: a wrapper needs the key `{key}`, which another entry has")
        self._taken.add(key)
        self.flat[key] = tensor


def has_wrappers(entries: object) -> bool:
    return isinstance(entries, Mapping) and any(isinstance(value, Wrapper) for value in entries.values())


def packed(entries: Mapping[str, Tensor]) -> dict[str, Tensor]:
    packer = _Packer(entries)
    for key, value in entries.items():
        if isinstance(value, Wrapper):
            packer.add(key, value)
    return packer.flat


def wrappers_in(flat: Mapping[str, Tensor], origin: object) -> tuple[dict[str, Wrapper], set[str]]:
    """The wrappers by their keys, and the keys of the entries that they were made from. No other entry is read."""
    wrappers, used, made, tensors = {}, set(), dict[bytes, Wrapper](), dict[str, Tensor]()

    def rebuilt(description: Any) -> Tensor:
        if isinstance(description, str):
            if description not in tensors:
                tensors[description] = flat[description]
            return tensors[description]
        cls = _class_named(description["class"])
        classes = _classes_in_fields(cls)
        metadata, attributes = (
            {name: decode(value, classes) for name, value in description[part].items()}
            for part in ("metadata", "attributes")
        )
        inner = {name: rebuilt(each) for name, each in description["tensors"].items()}
        state = dict(zip(Geometry._fields, decode(description["geometry"], {})))  # type: ignore[call-overload]
        state.update(format=1, fields={**metadata, **inner}, attributes=attributes, requires_grad=False)
        return checkpoints.rebuild(cls, state)

    for key in (key for key in flat if key.endswith(SUFFIX)):
        name = key.removesuffix(SUFFIX)
        try:
            text = bytes(flat[key].tolist())
            if text not in made:  # Tied weights have the same description.
                description = json.loads(text)
                if description["format"] > FORMAT:
                    raise _Unreadable(f"it has format {description['format']}. Upgrade dynamo-subclass-fix")
                made[text] = rebuilt(description)  # type: ignore[assignment]
        except _Unreadable as error:
            raise ValueError(f"dynamo_subclass_fix: cannot load `{name}` from {origin}: {error}.") from None
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
            problem = f"`{name}` in {origin} is damaged, or does not fit its class ({type(error).__name__}: {error})"
            raise ValueError(f"dynamo_subclass_fix: {problem}") from error
        wrappers[name] = made[text]
        used.add(key)
    return wrappers, used | tensors.keys()


def unpacked(flat: Mapping[str, Tensor], origin: object) -> dict[str, Tensor]:
    wrappers, used = wrappers_in(flat, origin)
    return {**{key: value for key, value in flat.items() if key not in used}, **wrappers}


class _Unreadable(Exception):
    """The file is sound, but this program cannot read it."""


def _name_of(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _class_named(name: str) -> type[Wrapper]:
    """Among the classes that exist already, as a file must not cause an import. A class defined again wins."""
    found = [cls for cls in subclasses_of(Wrapper) if _name_of(cls) == name]
    if not found:
        raise _Unreadable(f"no TraceableTensor is named {name!r:.200}. Import the module that defines it first")
    return found[-1]


def _classes_in_fields(cls: type[Wrapper]) -> dict[str, type]:
    return {kind.__qualname__: kind for field in cls._declaration.fields.values() for kind in field.stored_types}
