"""Turns what happened to each frame into a report in which each finding stands once."""

from __future__ import annotations

import dataclasses
import linecache
from collections import Counter

import torch

from dynamo_subclass_fix.diagnosis import advice, fallbacks, places, recompiles
from dynamo_subclass_fix.diagnosis.compile_events import Fate, Frame, GraphBreak, Outcome
from dynamo_subclass_fix.diagnosis.cures import CURE_OPENING, cures_for, switch_on
from dynamo_subclass_fix.diagnosis.report import EFFECTS, Break, DdpSplit, Fallback, PatchUse, Place, Recompile, Report
from dynamo_subclass_fix.patching import usage
from dynamo_subclass_fix.switches import registry
from dynamo_subclass_fix.torch_api.causes import Cause

_EFFECT_OF = {Fate.SPLIT: "split", Fate.CUT_SHORT: "eager", Fate.ABANDONED: "eager", Fate.RAISED: "error"}
# Dynamo turns these away unread, so most of those in libraries have nothing to compile.
_UNREAD = (Fate.GENERATOR, Fate.UNDER_DISPATCH_MODE, Fate.DISABLED)
_AFTER_A_BREAK = "Start with the graph breaks: this library function is compiled by itself only because of one."
_FOUNDATIONS = ("torch", places.STANDARD_LIBRARY, places.OWN_PACKAGE)
#: What Dynamo meets in library code that it compiles out of its context, and traces when it is inlined.
_OUT_OF_CONTEXT = ("other", "skipped-function", "native-function", "context-manager", "requires-grad")


class Collector:
    def __init__(self, report: Report, count_earlier_uses: bool = False) -> None:
        self.report = report
        self._breaks: dict[object, Break] = {}
        self._last_sighting: dict[object, tuple[GraphBreak, Break]] = {}
        #: For each function that a break has interrupted, the first cause of that.
        self._interrupted: dict[tuple[str, str], Break] = {}
        self._fates: set[Fate] = set()
        self._traced_modules: set[str] = set()
        self._uses_before = Counter({} if count_earlier_uses else usage.uses)
        report.torch_version = str(torch.__version__)
        self.refresh_patches()

    def add(self, outcome: Outcome) -> None:
        report = self.report
        if outcome.fate in _UNREAD and not self._worth_reporting(outcome):
            return
        self._fates.add(outcome.fate)
        if outcome.rescue:
            self._add_fallback(fallbacks.fallback_for_rescue(outcome))
        else:
            report.graphs += outcome.graphs
        if outcome.graph_break is not None and outcome.fate in _EFFECT_OF:
            found = self._add_break(outcome, outcome.graph_break)
            if _EFFECT_OF[outcome.fate] == "eager":
                start = outcome.graph_break.stack[0] if outcome.fate is Fate.CUT_SHORT else outcome.frame
                self._add_fallback(fallbacks.fallback_after(found, outcome, start.line))
        elif (fallback := fallbacks.fallback_without_break(outcome)) is not None:
            self._add_fallback(fallback)
        if outcome.failed_guard is not None and outcome.fate is not Fate.OVER_LIMIT:
            report.recompiles.append(self._recompile_of(outcome))
        if outcome.buckets is not None and outcome.graphs:
            report.ddp_splits.append(DdpSplit(*outcome.frame, *outcome.buckets))
        self._traced_modules |= outcome.modules
        self.refresh_patches()

    def refresh_patches(self) -> None:
        self.report.patches = [
            PatchUse(patch.name, patch.state.value, patch.reason, self._was_used(patch.name))
            for patch in registry.status()
        ]

    def _worth_reporting(self, outcome: Outcome) -> bool:
        if outcome.fate is Fate.GENERATOR:
            return places.is_users(outcome.frame)
        # One reason holds for every function that the first one calls.
        return outcome.fate not in self._fates

    def _was_used(self, name: str) -> bool:
        # A wrapper that Dynamo traces is never called, and so cannot be observed.
        return registry.patches[name].module in self._traced_modules or usage.uses[name] > self._uses_before[name]

    def _add_fallback(self, fallback: Fallback) -> None:
        if fallback not in self.report.fallbacks:
            self.report.fallbacks.append(fallback)

    def _add_break(self, outcome: Outcome, graph_break: GraphBreak) -> Break:
        instruction = (graph_break.stack[-1][:2], graph_break.columns)
        earlier, found = self._last_sighting.get(instruction, (None, None))
        if earlier is None or found is None or not _is_echo(graph_break, earlier):
            fresh = _describe(outcome, graph_break)
            found = self._breaks.setdefault((fresh.file, fresh.line, instruction, fresh.cause), fresh)
            found.count += 1
            if found is fresh:
                found.follows = self._first_cause(outcome, fresh)
        if found.follows is None:
            self._interrupted[outcome.frame.file, outcome.frame.function] = found
        self._last_sighting[instruction] = (graph_break, found)
        found.effect = min(found.effect, _EFFECT_OF[outcome.fate], key=EFFECTS.index)
        self.report.breaks = sorted(self._breaks.values(), key=Break.severity, reverse=True)
        return found

    def _first_cause(self, outcome: Outcome, found: Break) -> str | None:
        """The place of the break that sent this library code to the compiler alone, if this one may be its effect."""
        is_contextual = found.cause in _OUT_OF_CONTEXT or found.refusal == Cause.MODEL_OUTPUT_WRITE.label
        if found.library is None or not is_contextual or found.advice.startswith(CURE_OPENING):
            return None
        cause = self._break_above(outcome)
        return None if cause is None else cause.place

    def _break_above(self, outcome: Outcome) -> Break | None:
        causes = (self._interrupted.get((frame.file, frame.function)) for frame in reversed(outcome.callers))
        return next(filter(None, causes), None)

    def _recompile_of(self, outcome: Outcome) -> Recompile:
        recompile = recompiles.recompile_of(outcome)
        if cures := cures_for(f"Recompiling function\n{outcome.failed_guard}", outcome.modules):
            return dataclasses.replace(recompile, advice=switch_on(cures))
        if not places.is_users(outcome.frame) and self._break_above(outcome):
            return dataclasses.replace(recompile, advice=_AFTER_A_BREAK)
        return recompile


def _is_echo(graph_break: GraphBreak, earlier: GraphBreak) -> bool:
    """Dynamo compiles a function that it failed to inline by itself, and so meets the same break one call nearer."""
    inner, outer = ([frame[:2] for frame in sighting.stack] for sighting in (graph_break, earlier))
    return len(inner) < len(outer) and inner == outer[-len(inner) :]


def _describe(outcome: Outcome, graph_break: GraphBreak) -> Break:
    written = [frame for frame in graph_break.stack if not _is_machinery(frame)]
    innermost = (written or graph_break.stack)[-1]
    stack = (*outcome.callers, *graph_break.stack)
    own = places.innermost_users_frame(stack) or innermost
    # Advice about the insides of torch or Python is for the function that called them.
    callers = [frame for frame in stack if places.library_of(frame.file) not in _FOUNDATIONS]
    holder = callers[-1] if callers else innermost
    if holder.function.endswith(("comp>", "<genexpr>")):  # Nothing can decorate a comprehension.
        named = [frame for frame in stack if frame.file == holder.file and not frame.function.startswith("<")]
        holder = named[-1] if named else holder
    return Break(
        *own,
        source=_source(own),
        library=None if innermost == own else Place(*innermost, _source(innermost)),
        columns=graph_break.columns and list(graph_break.columns),
        count=0,
        effect=EFFECTS[-1],
        message=graph_break.message,
        refusal=graph_break.refusal.cause.label if graph_break.refusal else None,
        **advice.explain(graph_break, holder, outcome.modules)._asdict(),
    )


def _is_machinery(frame: Frame) -> bool:
    """Whether the frame is a polyfill or one of our helpers, which only the tracer runs."""
    return "/_dynamo/polyfill" in frame.file.replace("\\", "/") or places.library_of(frame.file) == places.OWN_PACKAGE


def _source(frame: Frame) -> str:
    linecache.checkcache(frame.file)  # In a notebook, a module may have been edited and loaded again.
    return linecache.getline(frame.file, frame.line).strip()
