"""What every patch of Dynamo needs, spelled so that it works from torch 2.1 on."""

from __future__ import annotations

from typing import Any, NoReturn

from torch._dynamo import exc
from torch._dynamo.variables import ConstantVariable
from torch._dynamo.variables.base import VariableTracker

from dynamo_subclass_fix.compat.release import RELEASE

Translator = Any

#: The method through which Dynamo reads an attribute of a tracker.
GETATTR_HOOK = "var_getattr" if RELEASE < (2, 14) else "tp_getattro_impl"


def raise_unsupported(message: str) -> NoReturn:
    """For a break that `diagnosis.causes` knows by its wording, and has the advice for."""
    raise exc.Unsupported(message)


def break_graph(what: str, advice: str) -> NoReturn:
    message = f"dynamo_subclass_fix: {what}. {advice}."
    if RELEASE < (2, 10):
        exc.unimplemented(message)
    else:
        exc.unimplemented(gb_type="Tensor subclass", context="", explanation=message, hints=[])
    raise AssertionError("unimplemented() returned")


def const(value: object) -> VariableTracker:
    return ConstantVariable(value) if RELEASE < (2, 2) else ConstantVariable.create(value)


def pending_writes(tx: Translator, tracker: VariableTracker) -> dict[str, VariableTracker]:
    """The attributes that traced code has set or deleted on the object."""
    key = tracker.mutable_local if RELEASE < (2, 6) else tracker
    return tx.output.side_effects.store_attr_mutations.get(key, {})
