"""Where output is deferred."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dynamo_subclass_fix.torch_api.trackers import Translator

VARIABLE = "DYNAMO_SUBCLASS_FIX_DEFER_OUTPUT"


def is_deferring(tx: Translator) -> bool:
    """Under `fullgraph=True`, where stock torch would raise; elsewhere only on request. Never in export."""
    if tx.export or tx.output.root_tx.one_graph:
        return not tx.export
    setting = os.environ.get(VARIABLE, "").strip()
    if setting not in ("", "0", "1"):
        raise ValueError(f"{VARIABLE}={setting!r}: the valid values are 0 and 1")
    return setting == "1"
