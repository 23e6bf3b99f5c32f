"""The stored form of a `TraceableTensor`. Checkpoints name `rebuild` by its module, so it can never move."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import inspect
import pickle
import types
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

from dynamo_subclass_fix.protocol.blanks import STANDS_FOR_TRAINED
from dynamo_subclass_fix.protocol.old_releases import allow_loading
from dynamo_subclass_fix.protocol.wrapper import (
    Geometry,
    Wrapper,
    assemble,
    build,
    fields_of,
    is_real,
    kind_of,
    unique_hash,
    values_of,
)
from dynamo_subclass_fix.torch_api.introspection import store_attribute, stored_attributes

FORMAT = 1
_FAILS_ON_FAKES = (RuntimeError, TypeError, ValueError, IndexError, AssertionError)
#: The latest kinds of wrapper whose shape was right. A model has few.
_checked: collections.deque[object] = collections.deque(maxlen=64)


def stored_form(wrapper: Wrapper) -> tuple[object, ...]:
    """Plain data under field names, and none of torch's private functions, which differ between releases."""
    fields, geometry = fields_of(wrapper), Geometry.of(wrapper)
    state = {
        "format": FORMAT,
        "fields": fields,
        "shape": tuple(geometry.shape),
        "stride": tuple(geometry.stride),
        "dtype": geometry.dtype,
        "requires_grad": wrapper.requires_grad,
        "attributes": {
            name: value
            for name, value in stored_attributes(wrapper).items()
            if name not in (*fields, STANDS_FOR_TRAINED)
        },
    }
    if not is_real(wrapper):
        # Before they ask for a hash, releases key their compile cache on the pickle of the traced input.
        state["hash"] = unique_hash(wrapper)
    return rebuild, (type(wrapper), state)


def rebuild(cls: type[Wrapper], state: dict[str, Any]) -> Wrapper:
    if not (isinstance(cls, type) and issubclass(cls, Wrapper)):
        raise TypeError(f"The checkpoint holds a TraceableTensor, but {cls!r} is not one")
    if state["format"] > FORMAT:
        raise RuntimeError(
            f"This {cls.__name__} was saved in format {state['format']}, and this dynamo-subclass-fix reads up to "
            f"format {FORMAT}. Upgrade dynamo-subclass-fix."
        )
    try:
        fields = cls._declaration.bind((), state["fields"])
    except TypeError as error:
        raise TypeError(f"The checkpoint does not fit the class as it is now declared: {error}") from None
    wrapper = assemble(cls, fields, Geometry(state["shape"], state["stride"], state["dtype"]))
    _check_shape(wrapper)
    for name, value in state["attributes"].items():
        member = inspect.getattr_static(cls, name, None)
        is_slot = isinstance(member, types.MemberDescriptorType)
        if (callable(member) or hasattr(member, "__get__")) and not is_slot and name != "_is_param":
            raise ValueError(
                f"The checkpoint gives a {cls.__name__} the attribute {name!r}, which would hide the class's own"
            )
        if name not in fields:
            store_attribute(wrapper, name, value)
    wrapper.requires_grad_(state["requires_grad"])
    return wrapper


def _check_shape(wrapper: Wrapper) -> None:
    """`dense()` runs on fakes, as torch may fill the storages only later. If it needs values, the first use checks."""
    cls, stored, mode = type(wrapper), Geometry.of(wrapper), FakeTensorMode(allow_non_fake_inputs=True)
    if (kind := (cls, stored, *map(kind_of, fields_of(wrapper).values()))) in _checked:
        return
    fields = {
        name: mode.from_tensor(value) if isinstance(value, Tensor) else value
        for name, value in fields_of(wrapper).items()
    }
    problem: Exception | None = None
    with mode:
        try:
            values_of(assemble(cls, fields, stored))
        except _FAILS_ON_FAKES as error:
            with contextlib.suppress(*_FAILS_ON_FAKES):
                problem = error if build(cls, fields, stored.dtype).shape != stored.shape else None
    if problem is not None:
        raise ValueError(
            f"The checkpoint gives a {cls.__name__} the shape {tuple(stored.shape)}, which its fields contradict"
        ) from problem
    _checked.append(kind)


def allow_type(kind: type) -> None:
    """Let `torch.load(weights_only=True)` make an object of a class that a field's annotation mentions."""
    allow_loading(_without_constructor(kind) if dataclasses.is_dataclass(kind) else kind)


def _without_constructor(record: Any) -> type:
    """A file may call whatever is allowed. So it gets a twin of this name, whose instances turn into the real class."""

    def become(self: object) -> None:
        object.__setattr__(self, "__class__", record)

    def new(cls: type, *args: object, **kwargs: object) -> object:
        self: object = object.__new__(cls)
        if not dataclasses.fields(record):  # Nothing may follow.
            become(self)
        return self

    def init(self: object, *args: object, **kwargs: object) -> None:
        if record not in torch.serialization.get_safe_globals():
            raise pickle.UnpicklingError(f"the file calls {record.__name__}. If you trust it, use `add_safe_globals`")
        become(self)
        record.__init__(self, *args, **kwargs)

    def set_state(self: Any, state: Any) -> None:
        become(self)
        if hasattr(record, "__setstate__"):
            return self.__setstate__(state)
        for part in state if isinstance(state, tuple) else (state,):
            for name, value in (part or {}).items():
                store_attribute(self, name, value)
        return None

    members = {"__new__": new, "__init__": init, "__setstate__": set_state, "__slots__": ()}
    names = {"__module__": record.__module__, "__qualname__": record.__qualname__}
    return type(record)(record.__name__, (record,), {**members, **names})


allow_loading(rebuild)
