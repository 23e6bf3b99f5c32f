"""Hooks and `retain_grad()` on plain tensors beside an instance. Torch alone is right, as it breaks sooner.

A compiled graph is one step for autograd, so a hook on a value within it sees only the gradient from outside.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from torch._dynamo.exc import Unsupported
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables import VariableTracker

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import Lifetime, Note
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.tensors import has_history
from dynamo_subclass_fix.torch_api.trackers import Original, Translator, const
from dynamo_subclass_fix.tracing.state import follows_an_instance
from dynamo_subclass_fix.tracing.trackers import fake_of

WATCHING_METHODS = ("register_hook", "retain_grad")
_IS_WATCHED = Note("has a watched activation", bool, Lifetime.FRAME)


def watch_gradient(
    tx: Translator, tensor: VariableTracker, name: str, stock: Callable[[], VariableTracker]
) -> VariableTracker:
    with _noting_a_break(tx, tensor):
        if name != "retain_grad":
            return stock()
        if (fake := fake_of(tensor)).requires_grad and not has_history(fake):
            return const(None)  # A leaf keeps its gradient anyway.
        break_graph(Cause.TENSOR_PROPERTY, "`retain_grad` is called on a tensor")


def read_method(original: Original, tensor: VariableTracker, tx: Translator) -> VariableTracker:
    """Newer releases break at the mere mention of `retain_grad`."""
    with _noting_a_break(tx, tensor) if follows_an_instance(tx.output) else contextlib.nullcontext():
        return original(tensor, tx)


@contextlib.contextmanager
def _noting_a_break(tx: Translator, tensor: VariableTracker) -> Iterator[None]:
    try:
        yield
    except Unsupported:
        node = tensor.as_proxy().node
        if node.op != "placeholder" and node.users:
            _IS_WATCHED.set(tx.output, True)
        raise


def has_watched_activation(output: OutputGraph) -> bool:
    """Whether the graph ends at such a call, on a value that it has both computed and used."""
    return bool(_IS_WATCHED.peek(output))
