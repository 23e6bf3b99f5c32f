"""The stored form of a `TraceableTensor`. Checkpoints name `rebuild` by its module, so it can never move."""

from __future__ import annotations

from typing import Any

from dynamo_subclass_fix.protocol.caching import stable_hash
from dynamo_subclass_fix.protocol.old_releases import allow_loading
from dynamo_subclass_fix.protocol.wrapper import Geometry, Wrapper, assemble, fields_of, is_real
from dynamo_subclass_fix.torch_api.introspection import stored_attributes

FORMAT = 1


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
        "attributes": {name: value for name, value in stored_attributes(wrapper).items() if name not in fields},
    }
    if not is_real(wrapper):
        # Before they ask for a hash, releases key their compile cache on the pickle of the traced input.
        state["hash"] = stable_hash(wrapper)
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
    # dense() is not run: torch may fill the storages only after this.
    wrapper = assemble(cls, fields, Geometry(state["shape"], state["stride"], state["dtype"]))
    for name, value in state["attributes"].items():
        if name not in fields:
            setattr(wrapper, name, value)
    wrapper.requires_grad_(state["requires_grad"])
    return wrapper


allow_loading(rebuild)
