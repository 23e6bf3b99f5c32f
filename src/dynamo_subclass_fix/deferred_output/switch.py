"""Where output is deferred."""

from __future__ import annotations

import os
from typing import Any

VARIABLE = "DYNAMO_SUBCLASS_FIX_DEFER_OUTPUT"


def is_deferring(tx: Any) -> bool:
    """Under `fullgraph=True`, where stock torch would raise; elsewhere only on request. Never in export."""
    return not tx.export and (tx.output.root_tx.one_graph or _is_requested())


def _is_requested() -> bool:
    setting = os.environ.get(VARIABLE, "").strip()
    if setting not in ("", "0", "1"):
        raise ValueError(f"{VARIABLE}={setting!r}: the valid values are 0 and 1")
    return setting == "1"
