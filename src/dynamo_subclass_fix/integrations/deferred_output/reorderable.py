"""Keep the messages of `torch._dynamo.config.reorderable_logging_functions`.

Dynamo files such a call with the frame that makes it, and replays only those of the outermost frame.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._dynamo.variables import ConstantVariable
from torch._dynamo.variables.misc import DebuggingVariable

from dynamo_subclass_fix.compat.basics import raise_unsupported
from dynamo_subclass_fix.integrations.deferred_output.capture import Refusal, as_it_will_be
from dynamo_subclass_fix.integrations.deferred_output.script import Script, watch_for_the_end
from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.patching.usage import record_use


def install(seams: Seams) -> None:
    seams.wrap(DebuggingVariable, "call_function", call_function, expects=("self", "tx", "args", "kwargs"))
    watch_for_the_end(seams)


def call_function(original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if tx.export:
        return original(function, tx, args, kwargs)
    try:
        Script.of(tx).defer(tx, as_it_will_be(function.source), args, kwargs)
    except Refusal as refusal:
        raise_unsupported(f"`{function.value.__name__}` cannot be reordered: {refusal}.")
    record_use("reorderable-logging")
    return ConstantVariable.create(None)
