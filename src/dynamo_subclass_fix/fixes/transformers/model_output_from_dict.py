"""Spread a dict over a `ModelOutput`'s fields, as its `__post_init__` does. Dynamo stores it in the first field."""

from __future__ import annotations

from collections.abc import Callable

from torch._dynamo.variables.dicts import ConstDictVariable, CustomizedDictVariable
from transformers.utils.generic import ModelOutput

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.trackers import Arguments, Keywords


def install(seams: Seams) -> None:
    seams.wrap(CustomizedDictVariable, "create", _create, expects=("user_cls", "args", "kwargs", "options"))


def _create(
    original: Callable[..., object], cls: type, user_cls: type, args: Arguments, kwargs: Keywords, options: object
) -> object:
    given = args[0] if len(args) == 1 and not kwargs else None
    if not (isinstance(given, ConstDictVariable) and issubclass(user_cls, ModelOutput) and _has_names_for_keys(given)):
        return original(cls, user_cls, args, kwargs, options)
    fields = given.keys_as_python_constant()
    # Dynamo keeps the declared fields only, in their order, so `output[0]` would be another than in eager.
    if list(fields) != [name for name in getattr(user_cls, "__dataclass_fields__", fields) if name in fields]:
        break_graph(
            Cause.MODEL_OUTPUT_KEYS,
            f"a {user_cls.__name__} is made from a dict with other keys than its fields, or in another order",
        )
    return original(cls, user_cls, [], fields, options)


def _has_names_for_keys(tracker: ConstDictVariable) -> bool:
    return all(key.vt.is_python_constant() and isinstance(key.vt.as_python_constant(), str) for key in tracker.items)
