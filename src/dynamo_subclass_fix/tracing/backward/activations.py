"""Hooks and `retain_grad()` on plain tensors beside an instance. Torch alone is right, as it breaks sooner.

A compiled graph is one step for autograd, so a hook on a value within it sees only the gradient from outside.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from torch._dynamo.exc import Unsupported
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables import VariableTracker

from dynamo_subclass_fix.torch_api.autograd import is_autograd_compiled
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import Lifetime, Note
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.tensors import has_history, tensors_of
from dynamo_subclass_fix.torch_api.trackers import Original, Translator, const, is_a
from dynamo_subclass_fix.tracing.state import follows_an_instance
from dynamo_subclass_fix.tracing.trackers import Instance, fake_of

WATCHING_METHODS = ("register_hook", "retain_grad")
#: For each activation that is watched after its use, whether it is an instance.
_WATCHED: Note[set[bool]] = Note("watched activations", set, Lifetime.FRAME)


def watch_gradient(
    tx: Translator, tensor: VariableTracker, name: str, stock: Callable[[], VariableTracker]
) -> VariableTracker:
    refuse_watching_after_use(tx, tensor)
    with _noting_a_break(tx, tensor):
        if name != "retain_grad":
            return stock()
        if (fake := fake_of(tensor)).requires_grad and not has_history(fake):
            return const(None)  # A leaf keeps its gradient anyway.
        break_graph(Cause.TENSOR_PROPERTY, "`retain_grad` is called on a tensor")


def refuse_watching_after_use(tx: Translator, tensor: VariableTracker) -> None:
    """Newer releases would trace a hook, and give it the gradient of the later uses alone."""
    node = tensor.as_proxy().node
    is_used = node.op != "placeholder" and any(result.requires_grad for result in tensors_of(*node.users))
    if is_used and not is_autograd_compiled():
        with _noting_a_break(tx, tensor):
            break_graph(Cause.TENSOR_PROPERTY, "the gradient of a value is watched after the graph has used the value")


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
            _WATCHED.of(tx.output).add(is_a(tensor, Instance))
        raise


def has_watched_activation(output: OutputGraph) -> bool:
    """Whether the graph ends at such a call, on a value that it has both computed and used.

    If that is an instance, this has Dynamo leave the whole frame to eager.
    """
    if True in (watched := _WATCHED.peek(output) or ()):
        # The object is made after the graph, and so is no step on the way to the graph's other results.
        break_graph(Cause.TENSOR_PROPERTY, "the gradient of an instance is watched after the graph has used it")
    return bool(watched)
