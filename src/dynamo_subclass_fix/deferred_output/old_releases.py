"""How releases differ in what they tell of a callee, and in how they trace text and generators."""

from __future__ import annotations

from typing import Any

import torch._dynamo
from torch._dynamo.variables import VariableTracker

from dynamo_subclass_fix.torch_api.release import RELEASE
from dynamo_subclass_fix.torch_api.sources import value_in
from dynamo_subclass_fix.torch_api.trackers import Translator

#: Before this, Dynamo runs a generator to its end as soon as it is called.
GENERATORS_ARE_LAZY = RELEASE >= (2, 7)
#: Before this, an f-string shows a symbolic number as its symbol, such as `s0`.
FORMATS_SYMBOLS_BY_VALUE = RELEASE >= (2, 5)
#: Whether Dynamo refuses an attribute that is a bound method of another object.
REFUSES_BORROWED_METHODS = RELEASE == (2, 5)


def object_of(tx: Translator, variable: VariableTracker) -> Any:
    """The function, class or instance that a realised variable stands for, or None."""
    fields = vars(variable)
    for field in ("wrapper_obj", "fn", "value", "_fn"):
        if field in fields:
            return fields[field]
    if RELEASE < (2, 6) and isinstance(variable, torch._dynamo.variables.misc.LoggingLoggerVariable):
        return value_in(tx, variable.source)
    return vars(type(variable)).get("_fn")  # Some builtins have a class of their own.


def is_ignored(function: object) -> bool:
    """Whether the user has told Dynamo to drop calls to this function or bound method."""
    setting = "ignore_logging_functions" if RELEASE >= (2, 11) else "ignore_logger_methods"
    ignored = getattr(torch._dynamo.config, setting, ())
    return any(entry in (function, getattr(function, "__func__", function)) for entry in ignored)
