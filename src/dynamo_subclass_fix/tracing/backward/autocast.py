"""Programs leave autocast before they call `backward()`, whereas torch traces that pass within it.

It would then round the gradients of a part that the program has kept in full precision.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch._dynamo.output_graph import OutputGraph

from dynamo_subclass_fix.torch_api.autograd import without_autograd_cache
from dynamo_subclass_fix.torch_api.compilation import Note, has_failed, proved_wrong, restart
from dynamo_subclass_fix.torch_api.operators import active_autocasts
from dynamo_subclass_fix.torch_api.trackers import Translator
from dynamo_subclass_fix.tracing.backward.lookups import watching
from dynamo_subclass_fix.tracing.state import Scope, has_met_a_subclass

#: Entered while a backward is traced with autocast turned off for it.
_TURNED_OFF = Note("autocast is turned off", Scope)
_NEEDS_AUTOCAST = "a backward needs autocast"


@contextlib.contextmanager
def tracing_without_autocast(tx: Translator) -> Iterator[None]:
    """For the backward of an `autograd.Function`, or a hook."""

    def is_ours() -> bool:
        return has_met_a_subclass(tx.output)

    is_wanted = active_autocasts() and not has_failed(tx, _NEEDS_AUTOCAST)
    if not (is_wanted and (is_ours() or proved_wrong(tx, tracing_without_autocast, is_ours))):
        yield
        return
    with torch._C._DisableAutocast(), _TURNED_OFF.of(tx.output):
        yield


def is_autocast_turned_off(tx: Translator) -> bool:
    return bool(_TURNED_OFF.peek(tx.output))


def trace_again_with_autocast(tx: Translator) -> NoReturn:
    """A backward that fails without it shows that this program does call `backward()` within autocast."""
    restart(tx, [_NEEDS_AUTOCAST], _NEEDS_AUTOCAST)


def compiling_without_autocast(output: OutputGraph) -> contextlib.AbstractContextManager[None]:
    """For a graph with a backward pass."""
    config: Any = torch._functorch.config
    if not active_autocasts() or has_failed(output.root_tx, _NEEDS_AUTOCAST):
        return contextlib.nullcontext()
    if not hasattr(config, "backward_pass_autocast"):
        return _differentiating_without_autocast()
    is_chosen = config.backward_pass_autocast != "same_as_forward"
    return contextlib.nullcontext() if is_chosen else config.patch(backward_pass_autocast="off")


@contextlib.contextmanager
def _differentiating_without_autocast() -> Iterator[None]:
    """Older releases have no such setting, and so no place for it in the key of their cache."""
    compiler = threading.current_thread()

    def differentiate(original: Callable[..., object], *args: object, **kwargs: object) -> object:
        with torch._C._DisableAutocast() if threading.current_thread() is compiler else contextlib.nullcontext():
            return original(*args, **kwargs)

    with without_autograd_cache(), watching(torch.autograd, "grad", differentiate):
        yield
