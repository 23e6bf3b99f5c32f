"""Whether traced code would reach `__torch_function__`, on subclasses and on modes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._dynamo.output_graph import OutputGraph
from torch.utils._device import DeviceContext

from dynamo_subclass_fix.torch_api.release import RELEASE
from dynamo_subclass_fix.torch_api.trackers import Translator

TRACES_MODES = RELEASE >= (2, 6)
TRACES_DISABLING_ALL = RELEASE >= (2, 8)
#: Later releases break the graph there. A hook after one of our breaks may meet this, with no subclass in sight.
CRASHES_AT_DISABLING_ALL = RELEASE < (2, 5)
#: What `redispatch_function` calls. Dynamo passes its arguments on to the function among them.
REDISPATCH = getattr(torch._C, "_skip_one_hop_torch_function", None)


def _flags(tx: Translator) -> Sequence[tuple[object, str]]:
    flags = [(tx.symbolic_torch_function_state, "torch_function_subclass_enabled")] if TRACES_MODES else []
    return [*flags, (tx.output, "torch_function_enabled")] if RELEASE < (2, 8) else flags


def subclass_dispatch_enabled(tx: Translator) -> bool:
    return bool(getattr(*_flags(tx)[0]))


@contextlib.contextmanager
def subclass_dispatch(tx: Translator, enabled: bool) -> Iterator[None]:
    before = [(owner, name, getattr(owner, name)) for owner, name in _flags(tx)]
    for owner, name, _ in before:
        setattr(owner, name, enabled)
    try:
        yield
    finally:
        for owner, name, value in before:
            setattr(owner, name, value)


def traced_modes(tx: Translator) -> Any:
    """Dynamo's stack of modes, with `call_torch_function_mode`, if a mode is active."""
    if not TRACES_MODES:
        return None
    state = tx.symbolic_torch_function_state
    return state if state.torch_function_mode_enabled and state.in_torch_function_mode() else None


def no_mode_is_active(_: object = None) -> bool:
    """For releases that do not trace modes. The mode behind `set_default_device` touches factory functions only."""
    depth = torch._C._len_torch_function_stack()
    return not depth or all(isinstance(torch._C._get_function_stack_at(i), DeviceContext) for i in range(depth))


def has_inlined_modes(output: OutputGraph) -> bool:
    """Whether modes that are active around the call are already in the graph."""
    return TRACES_MODES and bool(output.torch_function_mode_stack)


def has_own_modes(tx: Translator) -> bool:
    """Whether the traced code has entered or left one."""
    return TRACES_MODES and len(tx.symbolic_torch_function_state.mode_stack) != len(tx.output.torch_function_mode_stack)


@contextlib.contextmanager
def modes_around(output: OutputGraph) -> Iterator[None]:
    """Dynamo takes those that are active around the call off the stack while it traces."""
    modes = output.torch_function_mode_stack if TRACES_MODES else []
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)
    try:
        yield
    finally:
        for _ in modes:
            torch._C._pop_torch_function_stack()


@contextlib.contextmanager
def modes_suspended() -> Iterator[None]:
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)


def is_skipping(tx: Translator) -> bool:
    """Whether `torch.overrides.redispatch_function`, from 2.13, has asked the next dispatch to pass."""
    return RELEASE >= (2, 13) and bool(tx.symbolic_torch_function_state.skip_next)  # type: ignore[attr-defined]


def take_skip(tx: Translator) -> bool:
    if not is_skipping(tx):
        return False
    tx.symbolic_torch_function_state.skip_next = False  # type: ignore[attr-defined]
    return True
