"""Iterate over a sequence class of transformers' that has only `__len__` and `__getitem__`.

transformers 5 zips such a view of each layer's configuration whenever it makes a cache.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch._dynamo.variables import UserDefinedObjectVariable

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.trackers import Arguments, Translator, const


def install(seams: Seams) -> None:
    seams.wrap(UserDefinedObjectVariable, "unpack_var_sequence", _unpack, expects=("self", "tx"))


def _unpack(original: Callable[..., Arguments], view: UserDefinedObjectVariable, tx: Translator) -> Arguments:
    cls = type(view.value)
    if not (cls.__module__.startswith("transformers.") and getattr(cls, "__iter__", None) is Sequence.__iter__):
        return original(view, tx)
    length = view.call_method(tx, "__len__", [], {}).realize()
    if not length.is_python_constant():
        return original(view, tx)
    return [view.call_method(tx, "__getitem__", [const(index)], {}) for index in range(length.as_python_constant())]
