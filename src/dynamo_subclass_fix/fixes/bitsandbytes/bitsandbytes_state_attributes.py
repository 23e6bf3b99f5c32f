"""Trace `hasattr`, and `getattr` with a default, on a `QuantState`.

Torch 2.4 refuses both for any class with a `__getattr__`. This one only offers the state's parts for saving.
"""

from __future__ import annotations

from collections.abc import Callable

from bitsandbytes.functional import QuantState
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import UserDefinedObjectVariable

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.trackers import Translator, const


def install(seams: Seams) -> None:
    seams.wrap(UserDefinedObjectVariable, "call_hasattr", _call_hasattr, expects=("self", "tx", "name"))


def _call_hasattr(
    original: Callable[..., object], self: UserDefinedObjectVariable, tx: Translator, name: str
) -> object:
    if type(self.value) is not QuantState or tx.output.side_effects.has_pending_mutation_of_attr(self, name):
        return original(self, tx, name)
    if self.source:
        install_guard(AttrSource(self.source, name).make_guard(GuardBuilder.HASATTR))
    return const(hasattr(self.value, name))
