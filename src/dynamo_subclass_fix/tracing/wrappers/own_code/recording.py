"""Follows a wrapper's code line by line as it runs on fakes, and stops it before an effect that could not be undone."""

from __future__ import annotations

import gc
import inspect
import itertools
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._pytree import tree_leaves

from dynamo_subclass_fix.torch_api.tensors import storages_of
from dynamo_subclass_fix.tracing.authors import is_library, is_standard
from dynamo_subclass_fix.tracing.classes import is_users_wrapper
from dynamo_subclass_fix.tracing.wrappers.own_code.footprint import Footprint
from dynamo_subclass_fix.tracing.wrappers.own_code.lines import Line, lines_of
from dynamo_subclass_fix.tracing.wrappers.own_code.places import StatePlace
from dynamo_subclass_fix.tracing.wrappers.snapshots import objects_within

Result = TypeVar("Result")
Tracer = Callable[[FrameType, str, Any], Any]

_READS_BEHIND_TORCHS_BACK = frozenset(("tolist", "numpy", "data_ptr"))
_Environment = type(os.environ)


class Unrepeatable(Exception):
    """The code does something that a graph would not repeat. The text is a clause that says what."""


class _Stop(BaseException):
    """It passes the `except Exception` of the wrapper's code and of torch's."""


class CodeRecorder:
    def __init__(self) -> None:
        self.footprint = Footprint()
        #: The fake memory that operators have written to, as `storages_of` counts it.
        self.written: set[int] = set()
        self._lines_seen: set[tuple[int, int]] = set()
        self._on_a_line: set[str] = set()
        self._views_of_real: dict[int, Tensor] = {}
        self._objection: str | None = None
        self._muted_by: FrameType | None = None
        self._awaits_instructions: FrameType | None = None
        self._previous: Any = None
        self._own: Tracer | None = None

    def run(self, function: Callable[[], Result]) -> Result:
        """A debugger or a coverage tool that is active goes on getting its events."""
        collects, self._previous, self._own = gc.isenabled(), sys.gettrace(), self._on_call
        self._objection = self._muted_by = self._awaits_instructions = None
        gc.disable()  # A collection would run other people's finalisers in the midst of it.
        sys.settrace(self._own)
        try:
            return sys.call_tracing(function, ())  # Tracing is suspended while a debugger's prompt runs code.
        finally:
            if sys.gettrace() is self._own or self._objection is not None:
                sys.settrace(self._previous)
            else:
                self._objection = "is being debugged"
            self._previous = self._own = None
            if collects:
                gc.enable()
            if self._objection is not None:
                raise Unrepeatable(self._objection) from None

    def run_operator(
        self, dispatch: Callable[..., Result], mode: object, func: Any, types: Any, *operands: Any, **named: Any
    ) -> Result:
        """Wraps a mode's handler. Beneath an operator that only reads plain fakes, there is nothing to follow."""
        is_followed = sys.gettrace() is self._own and self._own is not None and self._previous is None
        if not is_followed or self._views_of_real:
            return dispatch(mode, func, types, *operands, **named)
        sys.settrace(None)
        try:
            if _is_uneventful(func, (operands, named)):
                return dispatch(mode, func, types, *operands, **named)
        finally:
            sys.settrace(self._own)
        return dispatch(mode, func, types, *operands, **named)

    def _pass_on(self, theirs: Tracer | None, frame: FrameType, event: str, argument: object) -> Tracer | None:
        if theirs is None:
            return None
        theirs = theirs(frame, event, argument) or (None if event == "call" else theirs)
        if sys.gettrace() is not self._own:  # It has put itself back, or a debugger has let go.
            self._previous = sys.gettrace()
            sys.settrace(self._own)
        return theirs

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Tracer | None:
        theirs = self._previous and self._pass_on(self._previous, frame, event, argument)
        code = frame.f_code
        if self._muted_by is not None:
            return theirs
        if code.co_name in _WATCHED_NAMES and (
            watch := _WATCHED.get(code, code.co_name == "<module>" and CodeRecorder._mute)
        ):
            on_return = watch(self, frame)
            return theirs if on_return is None else self._follow(theirs, on_return, None)
        if is_library(module := frame.f_globals.get("__name__")):
            is_followed = is_standard(module) and self._works_on_the_users_object(frame)
            return self._follow(theirs, self._on_return, self._on_standard_line) if is_followed else theirs
        if not self._is_wrappers_own(frame):
            return theirs
        self.footprint.enter(code)
        return self._follow(theirs, self._on_return, self._on_line)

    def _works_on_the_users_object(self, frame: FrameType) -> bool:
        """As a queue's `put` or `dataclasses.asdict` does."""
        code = frame.f_code
        if not code.co_argcount or not self._is_called_by_wrapper(frame):
            return False
        subject = frame.f_locals.get(code.co_varnames[0])
        return id(subject) in self.footprint.reached and not isinstance(
            subject, (type, Tensor, logging.Logger, _Environment)
        )

    def _is_wrappers_own(self, frame: FrameType) -> bool:
        """Torch calls other people's code too, such as tqdm's, and runs graphs that it has written."""
        code = frame.f_code
        if self.footprint.knows(code) or self.footprint.has_run(_caller_of(frame).f_code):
            return not code.co_filename.startswith("<eval_with_key")
        given = (value if isinstance(value, type) else type(value) for value in frame.f_locals.values())
        return any(map(is_users_wrapper, given)) and not code.co_filename.startswith("<eval_with_key")

    def _follow(
        self, theirs: Tracer | None, on_return: Callable[[FrameType, Any], None], on_line: Callable[..., None] | None
    ) -> Tracer:
        def on_event(frame: FrameType, event: str, argument: object) -> Tracer:
            nonlocal theirs
            if event == "opcode":
                self._on_instruction(frame)
                return on_event
            if self._awaits_instructions is frame:  # This Python has sent none, so the line may have had its effect.
                self._stop(frame, f"uses `{next(iter(self.footprint.volatile.values()))}`")
            if event == "line" and on_line is not None:
                on_line(frame)
            elif event == "return":
                on_return(frame, argument)
            theirs = self._pass_on(theirs, frame, event, argument)
            return on_event

        return on_event

    def _on_line(self, frame: FrameType) -> None:
        code, footprint = frame.f_code, self.footprint
        if (key := (id(code), frame.f_lineno)) in self._lines_seen and not footprint.volatile:
            return
        line = lines_of(code, code.co_filename)[frame.f_lineno]
        footprint.use_line(line, frame.f_globals)
        reads_memory = not _READS_BEHIND_TORCHS_BACK.isdisjoint(line.names)
        if line.looks_up_any_name:
            self._use_any_name(frame, line)
        for value, _ in footprint.reached.values() if reads_memory else ():
            if isinstance(value, Tensor) and _is_real(value):
                footprint.use_tensor(value)
        if not (line.looks_up_any_name or reads_memory):
            self._lines_seen.add(key)
        on_the_line = footprint.volatile.keys() & line.by_offset.values()
        self._on_a_line |= on_the_line
        for name in footprint.volatile.keys() - self._on_a_line:  # No line names it, so its use could not be seen.
            self._stop_at(frame, footprint.volatile[name])
        if on_the_line:  # It may lie in a branch of the line that is not taken.
            frame.f_trace_opcodes, self._awaits_instructions = True, frame
            sys.settrace(self._own)  # Python 3.12 looks at that flag only here.

    def _on_instruction(self, frame: FrameType) -> None:
        self._awaits_instructions = None
        name = lines_of(frame.f_code, frame.f_code.co_filename)[frame.f_lineno].by_offset.get(frame.f_lasti)
        if name in self.footprint.volatile:
            self._stop_at(frame, self.footprint.volatile[name])

    def _on_standard_line(self, frame: FrameType) -> None:
        """The standard library's own globals are not the program's state."""
        line = lines_of(frame.f_code, frame.f_code.co_filename)[frame.f_lineno]
        self.footprint.use_names(line.names)
        if line.looks_up_any_name:
            self.footprint.use_any_name_of(list(map(frame.f_locals.get, line.locals)), line.names)

    def _use_any_name(self, frame: FrameType, line: Line) -> None:
        if "globals" in line.globals:
            self._stop(frame, "uses `globals`")
        values = [*map(frame.f_locals.get, line.locals), *map(frame.f_globals.get, line.globals)]
        self.footprint.use_any_name_of(values, line.names)

    def _stop_at(self, frame: FrameType, label: str) -> NoReturn:
        self._stop(frame, f"uses `{label}` in `{frame.f_code.co_name}` of {os.path.basename(frame.f_code.co_filename)}")

    def _on_return(self, frame: FrameType, result: object) -> None:
        if frame.f_code in self.footprint.memoised and any(map(is_fake, objects_within(result))):
            self._stop(frame, f"fills the cache of `{frame.f_code.co_name}` with a tensor")

    def _stop(self, frame: FrameType, objection: str) -> NoReturn:
        """An exception from a trace function ends all tracing, so the other tracer is told now that the frames end."""
        self._objection = objection
        if self._previous is not None:
            stack = (caller for caller, _ in traceback.walk_stack(frame))
            for ended in itertools.takewhile(lambda caller: caller.f_code is not CodeRecorder.run.__code__, stack):
                self._previous(ended, "return", None)
        raise _Stop

    def _is_called_by_wrapper(self, frame: FrameType) -> bool:
        return self.footprint.has_run(_caller_of(frame).f_code)

    def _mute(self, frame: FrameType) -> Callable[[FrameType, object], None]:
        """What runs beneath an import, a warning or one of torch's log calls is not the wrapper's doing."""
        self._muted_by = frame
        return lambda *_: setattr(self, "_muted_by", None)

    def _on_log(self, frame: FrameType) -> Callable[[FrameType, object], None]:
        if self._is_called_by_wrapper(frame):
            self._stop(frame, "writes to a log")
        return self._mute(frame)

    def _on_level_test(self, frame: FrameType) -> None:
        if self._is_called_by_wrapper(frame):
            logger, level = frame.f_locals["self"], frame.f_locals["level"]
            self.footprint.add((id(logger), level), lambda: StatePlace(logger.name, lambda: logger.isEnabledFor(level)))

    def _on_environment_read(self, frame: FrameType) -> None:
        if self._is_called_by_wrapper(frame) and isinstance(name := frame.f_locals["key"], str):
            self.footprint.add((os, name), lambda: StatePlace(f"os.environ[{name!r}]", lambda: os.environ.get(name)))

    def _on_environment_use(self, frame: FrameType) -> None:
        if self._is_called_by_wrapper(frame):
            self._stop(frame, "changes or lists `os.environ`")

    def _on_operator(self, frame: FrameType) -> Callable[[FrameType, object], None] | None:
        """A real tensor becomes a constant of the graph, so the graph could neither write to it nor train it."""
        operator, args, kwargs = (frame.f_locals[name] for name in ("func", "args", "kwargs"))
        if not hasattr(operator, "_schema") or "lift_fresh" in operator.__name__:
            return None
        for tensor in filter(_is_real, tree_leaves((args, kwargs))):
            if tensor.requires_grad and torch.is_grad_enabled():
                self._stop(frame, "computes with a tensor that requires grad and is not among its inner tensors")
            self.footprint.use_tensor(tensor)
            self._views_of_real[id(tensor)] = tensor
        if operator._schema.is_mutable:
            parameters = operator._schema.arguments
            given = {**{parameter.name: value for parameter, value in zip(parameters, args)}, **(kwargs or {})}
            targets = [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]
            for target in (target for target in tree_leaves(targets) if isinstance(target, Tensor)):
                if id(target) in self._views_of_real:
                    self._stop(frame, "writes to a tensor that is not among its inner tensors")
                if not is_users_wrapper(type(target)):
                    self.written |= storages_of(target)
        elif operator.is_view and id(args[0]) in self._views_of_real:
            return lambda _, result: self._views_of_real.update({id(view): view for view in tree_leaves(result)})
        return None


def _is_uneventful(operator: Any, operands: object) -> bool:
    if getattr(operator, "namespace", None) != "aten" or operator._schema.is_mutable:
        return False
    return _has_only_plain_fakes(operands)


def _has_only_plain_fakes(value: object) -> bool:
    if isinstance(value, (list, tuple, dict)):
        return all(map(_has_only_plain_fakes, value.values() if isinstance(value, dict) else value))
    return type(value) in (FakeTensor, FunctionalTensor) or not isinstance(value, Tensor)


def _is_real(value: object) -> bool:
    kind = type(value)
    is_dense = issubclass(kind, Tensor) and kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_dense and not torch._is_functional_tensor(value) and torch._C._has_storage(value)  # type: ignore[arg-type]


def _caller_of(frame: FrameType) -> FrameType:
    """The nearest one outside the standard library."""
    while frame.f_back is not None and is_standard((frame := frame.f_back).f_globals.get("__name__")):
        pass
    return frame


_WATCHED: dict[object, Any] = {
    inspect.unwrap(function).__code__: watch  # type: ignore[arg-type]
    for function, watch in (
        (FakeTensorMode.dispatch, CodeRecorder._on_operator),
        (logging.Logger._log, CodeRecorder._on_log),
        (logging.Logger.isEnabledFor, CodeRecorder._on_level_test),
        (vars(warnings)["_showwarnmsg"], CodeRecorder._mute),
        (_Environment.__getitem__, CodeRecorder._on_environment_read),
        *(
            (vars(_Environment)[name], CodeRecorder._on_environment_use)
            for name in ("__setitem__", "__delitem__", "__iter__")
        ),
    )
}
#: Hashing a code object takes far longer than hashing its name, and this is asked at every call.
_WATCHED_NAMES = frozenset(("<module>", *(code.co_name for code in _WATCHED)))  # type: ignore[attr-defined]
