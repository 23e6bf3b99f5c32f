"""Finds out whether a program has a use for a patch that is off, from the code that Dynamo traces."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable

from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslator

from dynamo_subclass_fix.patching.patch import Audience
from dynamo_subclass_fix.patching.seams import Seams


def watch_for(audiences: Callable[[], Iterable[Audience]], on_meeting: Callable[[set[Audience]], None]) -> Seams:
    """Calls back when a frame has been traced, even in vain, so that all that one model meets comes together."""
    met: set[Audience] = set()

    def enter(original: Callable[..., object], output: OutputGraph, tx: InstructionTranslator) -> object:
        met.update(audience for audience in audiences() if _is_code_of(audience, tx))
        return original(output, tx)

    def run(original: Callable[..., object], tx: InstructionTranslator) -> object:
        try:
            return original(tx)
        finally:
            if met:
                on_meeting(set(met))
                met.clear()

    seams = Seams()
    seams.wrap(OutputGraph, "push_tx", enter, expects=("self", "tx"))
    seams.wrap(InstructionTranslator, "run", run, expects=("self",))
    seams.commit()
    return seams


def _is_code_of(audience: Audience, tx: InstructionTranslator) -> bool:
    cls = getattr(sys.modules.get(audience.module), audience.name, None)
    if str(tx.f_globals.get("__name__")).partition(".")[0] != audience.module.partition(".")[0]:
        # Another library may have put its own code in the class's place.
        return isinstance(cls, type) and getattr(vars(cls).get("forward"), "__code__", None) is tx.f_code
    if cls is None:  # The library has moved it, so any of its code may be that class's.
        return True
    members = (value.fget if isinstance(value, property) else value for value in vars(cls).values())
    methods = (inspect.unwrap(member) for member in members if callable(member))
    return any(getattr(method, "__code__", None) is tx.f_code for method in methods)
