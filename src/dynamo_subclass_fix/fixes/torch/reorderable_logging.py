"""Keep the messages of `torch._dynamo.config.reorderable_logging_functions`.

Dynamo files such a call with the frame that makes it, and replays only those of the outermost frame.
"""

from __future__ import annotations

from collections.abc import Callable

from torch._dynamo.variables.misc import DebuggingVariable

from dynamo_subclass_fix.deferred_output.calls import CallSite, breaking_unless_deferred
from dynamo_subclass_fix.deferred_output.capture import as_it_will_be
from dynamo_subclass_fix.deferred_output.script import defer
from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.trackers import Arguments, Keywords, Translator


def install(seams: Seams) -> None:
    seams.wrap(DebuggingVariable, "call_function", call_function, expects=("self", "tx", "args", "kwargs"))


def call_function(
    original: Callable[..., object], function: DebuggingVariable, tx: Translator, args: Arguments, kwargs: Keywords
) -> object:
    if tx.export:
        return original(function, tx, args, kwargs)
    with breaking_unless_deferred(f"`{function.value.__name__}`"):
        return defer(as_it_will_be(function.source), CallSite(tx, args, kwargs))
