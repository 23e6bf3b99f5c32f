"""Let an error through torch 2.0's `augment_exc_message`, which adds a string to its first argument, whatever it is."""

from __future__ import annotations

import importlib
from collections.abc import Callable

from dynamo_subclass_fix.patching.seams import Seams


def install(seams: Seams) -> None:
    for module in ("torch._dynamo.exc", "torch._dynamo.convert_frame"):
        seams.wrap(importlib.import_module(module), "augment_exc_message", _augment, expects=("exc",))


def _augment(original: Callable[..., None], exc: BaseException, *args: object, **kwargs: object) -> None:
    if exc.args and not isinstance(exc.args[0], str):
        exc.args = (str(exc.args[0]), *exc.args[1:])
    original(exc, *args, **kwargs)
