"""The object that one of Dynamo's sources names, on torch 2.1 and later."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch._dynamo import guards


def value_of(source: Any, locals: Mapping[str, Any], globals: Mapping[str, Any]) -> Any:
    """Evaluate the source as a guard would, in a frame with these variables."""
    helpers = guards._get_closure_vars() if hasattr(guards, "_get_closure_vars") else guards.CLOSURE_VARS
    name = source.name() if callable(source.name) else source.name
    return eval(name, {**helpers, "L": locals, "G": globals})


def value_in(tx: Any, source: Any) -> Any:
    """The same, in the frame that is being traced."""
    return value_of(source, tx.output.local_scope, tx.output.global_scope)
