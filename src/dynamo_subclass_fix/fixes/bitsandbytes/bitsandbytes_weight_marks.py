"""Let bitsandbytes' weights be rebuilt from their attributes after they have been compiled.

Dynamo leaves marks such as `_dynamo_static_input_type` in a parameter's `__dict__`. To merge an adapter or to move a
weight, peft and accelerate pass that whole dictionary to the constructor, which refuses what it does not know.
"""

from __future__ import annotations

from collections.abc import Callable

from bitsandbytes.nn import Int8Params, Params4bit

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.introspection import DYNAMO_MARKS


def install(seams: Seams) -> None:
    for weight_class in (Params4bit, Int8Params):
        seams.wrap(weight_class, "__new__", _new, expects=("cls", "data"))


def _new(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    return original(*args, **{name: value for name, value in kwargs.items() if not name.startswith(DYNAMO_MARKS)})
