"""Trace past the methods that transformers adds to `logging.Logger`.

Its models call `logger.warning_once` in `forward`. The real method is called on every step, and its cache keeps
the message from repeating. So the call may be made before the graph, and once for a region that backward runs again.
"""

from __future__ import annotations

import sys

from dynamo_subclass_fix.deferred_output.routing import ADDED_LOGGER_METHODS, LoggerMethod
from dynamo_subclass_fix.patching.seams import Seams


def install(seams: Seams) -> None:
    seams.require(sys.modules["transformers.utils.logging"], "warning_once")
    for name, once in (("warning_once", True), ("info_once", True), ("warning_advice", False)):
        seams.set_item(ADDED_LOGGER_METHODS, name, LoggerMethod(seams.count_use, once))
