"""Whether Python code is being traced and within what, and how to keep Dynamo out of it."""

from __future__ import annotations

import contextlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

import torch
import torch._dynamo
from torch._dynamo.output_graph import SubgraphTracer
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

if TYPE_CHECKING:
    from dynamo_subclass_fix.torch_api.trackers import Translator

Function = TypeVar("Function", bound=Callable[..., object])

#: True only in code that Dynamo is tracing. Where both exist, `is_compiling` is also true in other threads.
is_dynamo_tracing = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", torch._dynamo.is_compiling)
#: Sets Dynamo's frame callback and returns the one before. It costs a tenth of `torch.compiler.disable`.
set_frame_callback = torch._C._dynamo.eval_frame.set_eval_frame  # type: ignore[attr-defined]
count_dispatch_modes = torch._C._len_torch_dispatch_stack


def is_dispatch_tracing() -> bool:
    """Whether operators are being recorded or run on fake tensors, as by AOTAutograd and `make_fx`."""
    modes = _get_current_dispatch_mode_stack()
    return any(isinstance(mode, (FakeTensorMode, ProxyTorchDispatchMode)) for mode in modes)


def recorded_so_far() -> int:
    """How many nodes the graph has that AOTAutograd or `make_fx` is recording, if any."""
    modes = (mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, ProxyTorchDispatchMode))
    return sum(len(mode.tracer.graph.nodes) for mode in modes)


def is_tracing() -> bool:
    return is_dynamo_tracing() or (count_dispatch_modes() > 0 and is_dispatch_tracing())


def is_trial_run() -> bool:
    """Whether Dynamo is running a node only to learn its result's shape.

    Grad mode then says nothing: some releases leave it on inside an `autograd.Function`'s forward.
    """
    return is_running(torch._dynamo.utils.run_node)


def is_running(function: Callable[..., object]) -> bool:
    """Whether this thread is inside a call of `function`."""
    code = inspect.unwrap(function).__code__
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(inspect.currentframe()))


def never_a_root_frame(function: Function) -> Function:
    """Dynamo may inline `function`, but will not compile it by itself, as it would when generated code calls it."""
    torch._dynamo.eval_frame.skip_code(function.__code__)
    return function


def frames_of(tx: Translator | None) -> Iterator[Translator]:
    """The translator and those that inlined it, innermost first."""
    while tx is not None:
        yield tx
        tx = getattr(tx, "parent", None)


def is_within(inner: SubgraphTracer | None, outer: SubgraphTracer) -> bool:
    """Whether the graph of the first tracer is that of the second, or one of its subgraphs."""
    while inner is not None and inner is not outer:
        inner = inner.parent
    return inner is not None


def has_except_clause(tx: Translator) -> bool:
    """Whether an `except` of this frame covers its current instruction."""
    if sys.version_info < (3, 11):  # An `except` starts by copying the exception, or by dropping it.
        handlers = [block.target for block in tx.block_stack if block.inst.opname == "SETUP_FINALLY"]
        return any(handler.opname in ("DUP_TOP", "POP_TOP") for handler in handlers)
    entry = tx.current_instruction.exn_tab_entry
    while entry is not None:
        handler = entry.target
        if handler.opname == "PUSH_EXC_INFO":
            for index, instruction in enumerate(tx.instructions[tx.indexof[handler] + 1 :]):
                is_bare = index == 0 and instruction.opname == "POP_TOP"
                if is_bare or instruction.opname in ("CHECK_EXC_MATCH", "CHECK_EG_MATCH"):
                    return True
                if instruction.opname in ("RERAISE", "WITH_EXCEPT_START"):
                    break
        entry = handler.exn_tab_entry
    return False


def call_with_room(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """Call it with room for hundreds of frames in one block of Python's stack.

    From 3.11 a call that crosses the end of a block maps memory, and its return unmaps it. Where our wrappers put one
    of the compiler's loops at such an end, a compilation takes a third longer.

    The wrappers also take two or three times the frames for each call that is inlined, so the limit on those is raised.
    """
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 2000)
    try:
        return function(*args, **kwargs)
    finally:
        sys.setrecursionlimit(limit)


# A block is a power of two in size, so this frame leaves nearly half of its block free.
call_with_room.__code__ = call_with_room.__code__.replace(co_stacksize=2**15)


def without_dispatch_modes() -> contextlib.AbstractContextManager[object]:
    """For code that runs at every call, where there mostly are none."""
    return _disable_current_modes() if count_dispatch_modes() else contextlib.nullcontext()
