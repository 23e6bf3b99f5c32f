"""A warning that a filter turns into an error. Raised after the graph, it would come too late to stop a write."""

from __future__ import annotations

import operator
import warnings

from torch._dynamo.output_graph import OutputGraph

from dynamo_subclass_fix.deferred_output.calls import CallSite, CannotDefer
from dynamo_subclass_fix.deferred_output.text import is_text
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import proved_wrong
from dynamo_subclass_fix.torch_api.guards import guard_with
from dynamo_subclass_fix.torch_api.tensors import times_written
from dynamo_subclass_fix.torch_api.trackers import const, is_unrealised, known_value
from dynamo_subclass_fix.tracing.classes import MISSING


def _may_raise(category: type[Warning] | None, text: str | None) -> bool:
    """None stands for a category or a text that only the call knows."""
    for action, pattern, kind, module, line in warnings.filters:
        if (category is None or issubclass(category, kind)) and (text is None or not pattern or pattern.match(text)):
            is_certain = (category is not None or kind is Warning) and (text is not None or not pattern)
            if action == "error" or (is_certain and not module and not line):
                return action == "error"
    return vars(warnings)["defaultaction"] == "error"


def _category_and_text(site: CallSite) -> tuple[type[Warning] | None, str | None]:
    given = {**dict(zip(("message", "category"), site.args)), **site.kwargs}
    message = given.get("message", const(None))
    # Reading a text that comes from outside would add a guard on it.
    text = None if is_unrealised(message) else known_value(message)
    if not is_text(message):
        return None, None
    category = known_value(given["category"].realize(), MISSING) if "category" in given else None
    return None if category is MISSING else category or UserWarning, text if isinstance(text, str) else None


def _has_effects(output: OutputGraph) -> bool:
    nodes = output.root_tracer.graph.nodes
    is_written = (
        node.target is operator.setitem or (node.op == "placeholder" and times_written(node)) for node in nodes
    )
    return any(is_written) or not output.side_effects.is_empty()


def check_cannot_raise(site: CallSite) -> None:
    """A graph that changes nothing may as well raise late, so only the others depend on the filters."""
    tx, (category, text) = site.tx, _category_and_text(site)

    def raises_too_late() -> bool:
        if not _has_effects(tx.output):
            return False
        if _may_raise(category, text):
            return True
        guard_with(
            tx.import_source("warnings"),
            lambda _: not _may_raise(category, text),
            lambda _: "no filter makes a deferred warning an error",
        )
        return False

    if proved_wrong(tx, Cause.WARNING_IS_ERROR, raises_too_late):
        raise CannotDefer(Cause.WARNING_IS_ERROR, "a filter makes it an error, which must stop the graph's writes")
