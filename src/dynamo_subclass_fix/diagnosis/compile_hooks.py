"""Hooks that see how each frame's compilation ends, and change nothing about it.

None of them encloses `CatchErrorsWrapper.__call__`: from 2.8 on, Dynamo recognises `disable(recursive=False)` by the
frame just outside its own, so a wrapper there would get disabled functions compiled.
"""

from __future__ import annotations

import inspect
import re
import sys
import threading
from collections.abc import Callable, Iterable
from traceback import FrameSummary
from types import CodeType, FrameType
from typing import Any

import torch
from torch._dynamo import config, convert_frame, exc, output_graph, symbolic_convert, trace_rules, utils
from torch._dynamo.backends import distributed
from torch._dynamo.symbolic_convert import InstructionTranslator as Translator

from dynamo_subclass_fix.diagnosis.compile_events import Buckets, Enclosure, Fate, Frame, GraphBreak, Outcome
from dynamo_subclass_fix.diagnosis.old_releases import dispatch_mode_stops_compilation
from dynamo_subclass_fix.patching import usage
from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api import refusals
from dynamo_subclass_fix.torch_api.introspection import code_objects, name_as_written
from dynamo_subclass_fix.torch_api.refusals import Refused

# Early releases derive these two from `Unsupported`, or lack them.
_OTHER_ERRORS = [getattr(exc, name, exc.Unsupported) for name in ("UserError", "StepUnsupported")]
_BREAK_ERRORS = (exc.Unsupported, *(kind for kind in _OTHER_ERRORS if not issubclass(kind, exc.Unsupported)))
_Stock = Callable[..., Any]
_BRANCH = "Data-dependent branching"
# These breaks only pass on the one before them.
_SECONDARY = re.compile(r"Graph break under GenericContextWrappingVariable|\*\*\* While handling this graph break")
_NO_OPERATIONS = re.compile(r"no content in function call|No ops traced")


def _frame(file: str, line: int | None, function: str) -> Frame:
    return Frame(file, line or 0, name_as_written(function))


def _frames(summaries: Iterable[FrameSummary]) -> tuple[Frame, ...]:
    return tuple(_frame(summary.filename, summary.lineno, summary.name) for summary in summaries)


def _columns(tx: Translator) -> tuple[int, int] | None:
    positions = getattr(tx.current_instruction, "positions", None)
    if positions is None or positions.col_offset is None:
        return None
    return positions.col_offset, positions.end_col_offset


class _Compilation:
    """One frame on its way through the compiler. Dynamo may trace it several times; the last attempt counts."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self._root: Translator | None = None
        self._breaks: dict[str, GraphBreak] = {}
        self._latest: GraphBreak | None = None
        self._restarted_for: GraphBreak | None = None

    def note_break(self, error: exc.Unsupported) -> None:
        latest = self._latest
        # Dynamo may raise a break of its own that quotes one of ours, and would lose the refusal that ours carries.
        quotes_ours = latest is not None and latest.refusal is not None and latest.message in error.msg
        if latest is None or not (_SECONDARY.search(error.msg) or (quotes_ours and not isinstance(error, Refused))):
            columns = _columns(self._root.output.current_tx) if self._root else None
            stack = _frames(error.real_stack) or (self.outcome.frame,)
            latest = GraphBreak(error.msg, stack, columns, error.refusal if isinstance(error, Refused) else None)
        self._breaks[error.msg] = self._latest = latest

    def begin_attempt(self, tx: Translator) -> None:
        self._root, self._latest = tx, None
        self.outcome.graphs, self.outcome.buckets = 0, None

    def end_attempt(self, tx: Translator, error: BaseException | None) -> None:
        self._root = None
        self.outcome.error_stack = _frames(getattr(error, "real_stack", None) or ())
        if error is None:
            self._finished(tx)
        elif isinstance(error, exc.SpeculationRestartAnalysis):
            self._restarted_for, self.outcome.enclosure = self._latest, _enclosure(tx)
        elif isinstance(error, _BREAK_ERRORS):
            raises = tx.one_graph or getattr(tx, "error_on_graph_break", False)
            self.outcome.fate = Fate.RAISED if raises else Fate.ABANDONED
            self.outcome.graph_break, self.outcome.enclosure = self._break_of(error), _enclosure(tx)
        elif isinstance(error, exc.UncapturedHigherOrderOpError) and self._latest is not None:
            self.outcome.fate, self.outcome.graph_break = Fate.RAISED, self._latest  # `torch.cond` allows no break.
        elif isinstance(error, exc.SkipFrame):
            self._skipped(tx, error)

    def failed(self, error: Exception, fullgraph: bool) -> None:
        outcome = self.outcome
        outcome.graphs = 0
        if outcome.fate in (Fate.OVER_LIMIT, Fate.RAISED):
            return
        if not isinstance(error, _BREAK_ERRORS):
            outcome.fate = Fate.CRASH_SUPPRESSED if config.suppress_errors and not fullgraph else Fate.CRASHED
            cause = getattr(error, "inner_exception", error)
            outcome.detail, outcome.graph_break = f"{type(cause).__name__}: {cause}", None
        elif outcome.fate is not Fate.ABANDONED:  # The break came before or after tracing.
            outcome.fate, outcome.graph_break = Fate.RAISED if fullgraph else Fate.ABANDONED, self._break_of(error)

    def _finished(self, tx: Translator) -> None:
        outcome, reason = self.outcome, tx.output.compile_subgraph_reason
        if not reason.graph_break:
            return
        outcome.fate = Fate.CUT_SHORT if reason.reason == "step_unsupported" else Fate.SPLIT
        if reason.reason.startswith("generic_jump "):
            outcome.graph_break = GraphBreak(f"{_BRANCH}: {reason.reason}", _frames(reason.user_stack), _columns(tx))
        else:
            # The reason may be a mere label, and its stack that of the last place at which Dynamo could stop.
            known = self._breaks.get(reason.reason) or self._restarted_for or self._latest
            outcome.graph_break = known or GraphBreak(reason.reason, _frames(reason.user_stack) or (outcome.frame,))

    def _skipped(self, tx: Translator, error: BaseException) -> None:
        outcome = self.outcome
        outcome.graphs = 0
        if _NO_OPERATIONS.search(str(error)):
            outcome.fate = Fate.EMPTY
        elif "loop" in str(error):
            outcome.fate, outcome.enclosure = Fate.ABANDONED, Enclosure.LOOP
            branches = "JUMP" in tx.current_instruction.opname
            branch = GraphBreak(_BRANCH, _frames([tx.frame_summary()]), _columns(tx))
            outcome.graph_break = branch if branches or self._latest is None else self._latest
        else:
            outcome.fate, outcome.detail = Fate.SKIPPED, str(error)

    def _break_of(self, error: Any) -> GraphBreak:
        return self._breaks.get(error.msg) or self._latest or GraphBreak(error.msg, (self.outcome.frame,))


def _enclosure(tx: Translator) -> Enclosure | None:
    if tx.instruction_pointer is None:  # It had reached the `return`.
        return None
    if not tx.should_compile_partial_graph():
        return Enclosure.BLOCK
    return Enclosure.LOOP if tx.maybe_has_backedge() else None


class _Attempt:
    """Replaces the context in which the root translator runs, and so costs the tracer no stack depth."""

    def __init__(self, context: Any, compilation: _Compilation, tx: Translator) -> None:
        self._context, self._compilation, self._tx = context, compilation, tx

    def __enter__(self) -> object:
        self._compilation.begin_attempt(self._tx)
        return self._context.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> object:
        self._compilation.end_attempt(self._tx, error)
        return self._context.__exit__(kind, error, traceback)


class _RulesSeenByConvertFrame:
    """`trace_rules`, for one importer: the others call it while Dynamo is on, which would trace a wrapper."""

    def __init__(self, on_frame: Callable[[CodeType], None]) -> None:
        self._on_frame = on_frame

    def __getattr__(self, name: str) -> object:
        return getattr(trace_rules, name)

    def check(self, code: object, *args: object, **kwargs: object) -> bool:
        skipped = trace_rules.check(code, *args, **kwargs)
        if not skipped and isinstance(code, CodeType):
            self._on_frame(code)
        return skipped


class _Active(threading.local):
    def __init__(self) -> None:
        self.compilations: list[_Compilation] = []


class Hooks:
    def __init__(self, deliver: Callable[[Outcome], None]) -> None:
        self._deliver = deliver
        self._active = _Active()
        self._break_lines = utils.ExactWeakKeyDictionary()

    def install(self, seams: Seams) -> None:
        seams.wrap(convert_frame, "_compile", self._compile, ("code",))
        seams.wrap(symbolic_convert.InstructionTranslatorBase, "run_ctx_mgr", self._attempt, ("self",))
        seams.wrap(output_graph.OutputGraph, "push_tx", self._enter_function, ("self", "tx"))
        seams.wrap(output_graph, "increment_op_count", self._count_graph)  # Once for each graph sent to the backend.
        seams.wrap(distributed, "pretty_print_buckets", self._divide, ("buckets", "bucket_bytes_cap"))
        seams.replace(convert_frame, "trace_rules", _RulesSeenByConvertFrame(self._offer))
        seams.wrap(refusals, "warn_of_eager_run", self._note_rescue)
        seams.replace(usage, "is_observing", True)
        for code in code_objects(usage.call_observed.__code__):
            torch._dynamo.eval_frame.skip_code(code)  # A library may call a wrapper while Dynamo looks for frames.
        for kind in _BREAK_ERRORS:
            seams.wrap(kind, "__init__", self._note_break)
        if hasattr(convert_frame, "exceeds_cache_size_limit"):
            seams.wrap(convert_frame, "exceeds_cache_size_limit", self._check_limit)
            seams.wrap(convert_frame, "get_and_maybe_log_recompilation_reason", self._explain_recompilation)
        else:
            seams.wrap(convert_frame, "exceeds_recompile_limit", self._check_limit)
            seams.wrap(convert_frame, "get_and_maybe_log_recompilation_reasons", self._explain_recompilation)

    @property
    def _current(self) -> _Compilation:
        # Outside a compilation, or in one that began before the hooks went on, notes go to a record that nobody reads.
        compilations = self._active.compilations
        return compilations[-1] if compilations else _Compilation(Outcome(Frame("", 0, "")))

    def _outcome_for(self, code: CodeType) -> Outcome:
        callers = []
        running: FrameType | None = sys._getframe()
        while running is not None:
            # Code that Dynamo rewrote does not keep the line of the call at which it broke.
            line = self._break_lines.get(running.f_code, running.f_lineno)
            callers.append(_frame(running.f_code.co_filename, line, running.f_code.co_name))
            running = running.f_back
        return Outcome(_frame(code.co_filename, code.co_firstlineno, code.co_name), tuple(reversed(callers)))

    def _offer(self, code: CodeType) -> None:
        if config.disable:
            fate = Fate.DISABLED
        elif dispatch_mode_stops_compilation():
            fate = Fate.UNDER_DISPATCH_MODE
        elif code.co_flags & inspect.CO_GENERATOR and code.co_name != "<genexpr>":
            fate = Fate.GENERATOR
        else:
            return
        self._deliver(Outcome(_frame(code.co_filename, code.co_firstlineno, code.co_name), fate=fate))

    def _compile(self, original: _Stock, code: CodeType, *args: object, **kwargs: object) -> object:
        compilation = _Compilation(self._outcome_for(code))
        outcome = compilation.outcome
        self._active.compilations.append(compilation)
        try:
            result = original(code, *args, **kwargs)
        except Exception as error:
            arguments = inspect.signature(original).bind(code, *args, **kwargs).arguments
            compilation.failed(error, fullgraph=bool(arguments.get("one_graph")))
            self._deliver(outcome)
            raise
        finally:
            self._active.compilations.pop()
        guarded = getattr(result, "guarded_code", result)
        if guarded is not None and outcome.graph_break is not None and outcome.fate is Fate.SPLIT:
            self._break_lines[guarded.code] = outcome.graph_break.stack[0].line
        self._deliver(outcome)
        return result

    def _attempt(self, original: _Stock, tx: Translator) -> object:
        is_root = isinstance(tx, Translator)
        return _Attempt(original(tx), self._current, tx) if is_root else original(tx)

    def _enter_function(self, original: _Stock, output: object, tx: Translator) -> object:
        self._current.outcome.modules.add(str(tx.f_globals.get("__name__")))
        return original(output, tx)

    def _note_break(self, original: _Stock, error: exc.Unsupported, *args: object, **kwargs: object) -> None:
        original(error, *args, **kwargs)
        self._current.note_break(error)

    def _note_rescue(self, original: _Stock, subject: type, reason: str) -> None:
        self._current.outcome.rescue = f"it uses a {subject.__name__}, and {reason}"
        original(subject, reason)

    def _count_graph(self, original: _Stock, *args: object, **kwargs: object) -> object:
        self._current.outcome.graphs += 1
        return original(*args, **kwargs)

    def _divide(self, original: _Stock, buckets: list[Any], bucket_bytes_cap: int) -> object:
        extended = sum(bucket.opcount_increased_to_capture_external_output > 0 for bucket in buckets)
        if len(buckets) > 1 or extended:
            self._current.outcome.buckets = Buckets(len(buckets), extended, bucket_bytes_cap)
        return original(buckets, bucket_bytes_cap)

    def _check_limit(self, original: _Stock, *args: object, **kwargs: object) -> object:
        exceeded, limit = result = original(*args, **kwargs)
        if exceeded:
            self._current.outcome.fate, self._current.outcome.detail = Fate.OVER_LIMIT, limit
        return result

    def _explain_recompilation(self, original: _Stock, *args: object, **kwargs: object) -> object:
        guards = original(*args, **kwargs)
        # The first belongs to the version that ran last. Later releases put its compile id before it.
        self._current.outcome.failed_guard = re.sub(r"^[\d/_-]+: ", "", guards[0]) if guards else ""
        return guards
