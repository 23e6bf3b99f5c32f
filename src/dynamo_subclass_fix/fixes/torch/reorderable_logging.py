"""Keep the messages of `torch._dynamo.config.reorderable_logging_functions`.

Dynamo files such a call with the frame that makes it, and replays only those of the outermost frame.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._dynamo.variables import ConstantVariable
from torch._dynamo.variables.misc import DebuggingVariable

from dynamo_subclass_fix.deferred_output.capture import as_it_will_be, breaking_unless_deferred
from dynamo_subclass_fix.deferred_output.script import Script
from dynamo_subclass_fix.patching.seams import Seams


def install(seams: Seams) -> None:
    seams.wrap(DebuggingVariable, "call_function", call_function, expects=("self", "tx", "args", "kwargs"))


def call_function(original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if tx.export:
        return original(function, tx, args, kwargs)
    with breaking_unless_deferred(f"`{function.value.__name__}`"):
        Script.of(tx).defer(tx, as_it_will_be(function.source), args, kwargs)
    return ConstantVariable.create(None)
