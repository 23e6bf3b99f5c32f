"""Work out `re.findall` on constants while tracing, as newer releases of torch do.

transformers 4.46 and 4.47 find a model's loss function that way, from the name of its class, in every forward pass.
"""

from __future__ import annotations

import re

from torch._dynamo.variables import UserFunctionVariable, VariableTracker
from torch._dynamo.variables.functions import SkipFunctionVariable

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.libraries import package_of
from dynamo_subclass_fix.torch_api.trackers import (
    Arguments,
    Keywords,
    Original,
    Translator,
    const,
    known_value,
    new_list,
)


def install(seams: Seams) -> None:
    for tracker in (SkipFunctionVariable, UserFunctionVariable):
        seams.wrap(tracker, "call_function", _call, expects=("self", "tx", "args", "kwargs"))


def _call(
    original: Original, function: VariableTracker, tx: Translator, args: Arguments, kwargs: Keywords
) -> VariableTracker:
    is_findall = any(vars(function).get(field) is re.findall for field in ("value", "fn"))
    if not is_findall or kwargs or package_of(tx) != "transformers":
        return original(function, tx, args, kwargs)
    texts = [known_value(argument.realize()) for argument in args]
    if [type(text) for text in texts] != [str, str]:
        return original(function, tx, args, kwargs)
    return new_list(tx, map(const, re.findall(*texts)))
