"""Have Dynamo recognise transformers' `ModelOutput` whichever of transformers' modules are imported.

It looks for the class only in `transformers.file_utils`, a module that models no longer import.
"""

from __future__ import annotations

from collections.abc import Callable

from torch._dynamo.variables import dicts
from transformers.utils.generic import ModelOutput

from dynamo_subclass_fix.patching.seams import Seams


def install(seams: Seams) -> None:
    seams.wrap(dicts, "_is_matching_transformers_cls", _is_model_output, expects=("cls",))


def _is_model_output(original: Callable[[type], bool], cls: type) -> bool:
    return issubclass(cls, ModelOutput) or original(cls)
