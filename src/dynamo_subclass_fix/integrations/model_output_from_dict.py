"""Spread a dict over a `ModelOutput`'s fields, as its `__post_init__` does. Dynamo stores it in the first field."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._dynamo.variables.dicts import ConstDictVariable, CustomizedDictVariable
from transformers.utils.generic import ModelOutput

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.patching.usage import record_use


def install(seams: Seams) -> None:
    seams.wrap(CustomizedDictVariable, "create", _create, expects=("user_cls", "args", "kwargs", "options"))


def _create(original: Callable[..., Any], cls: type, user_cls: Any, args: Any, kwargs: Any, options: Any) -> Any:
    if issubclass(user_cls, ModelOutput) and len(args) == 1 and not kwargs and isinstance(args[0], ConstDictVariable):
        fields = args[0].keys_as_python_constant()
        if fields.keys() <= getattr(user_cls, "__dataclass_fields__", {}).keys():
            record_use("model-output-from-dict")
            return original(cls, user_cls, [], fields, options)
    return original(cls, user_cls, args, kwargs, options)
