"""Which attributes a function reads, and the object that holds them while its operator runs."""

from __future__ import annotations

import dis
import inspect
import types
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from dynamo_subclass_fix.opaque_ops.containers import items_within
from dynamo_subclass_fix.opaque_ops.declaration import Declaration
from dynamo_subclass_fix.torch_api.introspection import code_objects

#: Objects refer to each other in circles, as a bitsandbytes weight and its layer do.
DEEPEST_ATTRIBUTE = 5
_ABSENT = object()
_WITHOUT_STATE = (type(None), int, float, str, type, types.ModuleType, types.FunctionType)
_CODE = (types.FunctionType, staticmethod, classmethod, property)


def mentioned_names(declaration: Declaration, cls: type) -> tuple[str, ...]:
    """The data attributes of a `cls` that the function, its backward, or a method that they name might read."""
    if (known := declaration.owned.get(mentioned_names)) is None:
        known = declaration.owned[mentioned_names] = weakref.WeakKeyDictionary()
    if cls not in known:
        known[cls] = _find_names(declaration, cls)
    return known[cls]


def _find_names(declaration: Declaration, cls: type) -> tuple[str, ...]:
    pending = [*_names_in(declaration.function), *_names_in(declaration.backward)]
    seen: set[str] = set()
    data = []
    while pending:
        name = pending.pop()
        if name in seen or name.startswith("__"):
            continue
        seen.add(name)
        member = inspect.getattr_static(cls, name, _ABSENT)
        if isinstance(member, _CODE):
            pending += _names_in(member.fget if isinstance(member, property) else getattr(member, "__func__", member))
        elif name == "grad" or not isinstance(member, (types.MethodDescriptorType, types.GetSetDescriptorType)):
            data.append(name)
    return tuple(sorted(data))


def reachable(declaration: Declaration, value: object, label: str = "") -> Iterator[tuple[str, object]]:
    """The objects that the function can reach from `value` by the names in its code. It runs none of their code."""
    for item in items_within(value):
        if isinstance(item, _WITHOUT_STATE):
            continue
        yield label, item
        if label.count(".") <= DEEPEST_ATTRIBUTE:
            for name in mentioned_names(declaration, item.__class__):
                if (held := _stored(item, name)) is not None:
                    yield from reachable(declaration, held, f"{label}.{name}")


def _stored(owner: object, name: str) -> object:
    state = getattr(owner, "__dict__", {})
    if name in state:
        return state[name]
    if issubclass(type(owner), torch.nn.Module):
        for table in ("_parameters", "_buffers", "_modules"):
            if name in state[table]:
                return state[table][name]
    is_slot = isinstance(getattr(type(owner), name, None), types.MemberDescriptorType)
    return getattr(owner, name, None) if is_slot else None


def _names_in(function: Any) -> Iterator[str]:
    function = inspect.unwrap(function)
    # `x.to` must not be taken for `Module.to`, which leads to everything that a module holds.
    if hasattr(function, "__code__") and not (function.__module__ or "").startswith("torch."):
        for code in code_objects(function.__code__):
            steps = dis.get_instructions(code)
            yield from (step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD"))
            # Any identifier among the constants may be meant for getattr() or hasattr().
            yield from (text for text in code.co_consts if isinstance(text, str) and text.isidentifier())


class Carried:
    """Has the attributes that the graph carried, and its class's methods. Any other use is an error.

    The real object will not do: its tensors and its attributes are updated only when the graph has finished.
    """

    __slots__ = ("__dict__", "_carried_from")
    _carried_from: tuple[Declaration, type, str, tuple[str, ...]]

    def __init__(self, declaration: Declaration, cls: type, label: str, attributes: dict[str, object] | None) -> None:
        """`attributes` is None for an object that lies too deep to be carried."""
        known = () if attributes is None else mentioned_names(declaration, cls)
        object.__setattr__(self, "_carried_from", (declaration, cls, label, known))
        vars(self).update(attributes or {})

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._carried_from[1]

    def __getattr__(self, name: str) -> object:
        _, cls, _, known = self._carried_from
        member = inspect.getattr_static(cls, name, _ABSENT)
        if isinstance(member, _CODE):
            return member.__get__(self, cls)
        if name in known or name.startswith("__"):
            raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")
        _refuse(self, f"reads `{{}}.{name}`, which its own code does not name")

    def __setattr__(self, name: str, value: object) -> None:
        _refuse(self, f"assigns `{{}}.{name}`", "Assign it outside the function")

    def __delattr__(self, name: str) -> None:
        _refuse(self, f"deletes `{{}}.{name}`", "Delete it outside the function")

    def __bool__(self) -> bool:
        cls = self._carried_from[1]
        if hasattr(cls, "__bool__") or hasattr(cls, "__len__"):
            self._use_whole()
        return True

    def _use_whole(self, *args: object, **kwargs: object) -> NoReturn:
        _refuse(self, "uses `{}` other than through its attributes")

    __call__ = __getitem__ = __iter__ = __len__ = _use_whole


def _refuse(carried: Carried, deed: str, remedy: str = "Pass what it needs as an argument") -> NoReturn:
    declaration, _, label, _ = carried._carried_from
    raise RuntimeError(declaration.says(f"it {deed.format(label)}, and a compiled graph cannot follow that. {remedy}."))
