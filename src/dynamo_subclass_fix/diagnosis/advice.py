"""Puts one of Dynamo's breaks into plain words, and says what to do about it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from dynamo_subclass_fix.diagnosis.compile_events import Frame, GraphBreak
from dynamo_subclass_fix.diagnosis.cures import cures_for, describe_stack, patches_off, switch_on
from dynamo_subclass_fix.diagnosis.dynamo_causes import (
    DYNAMO_CAUSES,
    IN_A_LIBRARY,
    MODEL_CAUSES,
    UNKNOWN_ADVICE,
    UNKNOWN_AS_OPERATOR,
)
from dynamo_subclass_fix.diagnosis.places import OWN_PACKAGE, STANDARD_LIBRARY, is_users, library_of
from dynamo_subclass_fix.diagnosis.text import first_line
from dynamo_subclass_fix.patching.patch import PatchStatus
from dynamo_subclass_fix.torch_api.causes import Topic

#: A report's `cause` for the refusals of each topic, which its `refusal` tells apart.
_CAUSE_OF_TOPIC = {Topic.OUTPUT: "undeferrable-output", Topic.QUANTISER: "fake-quantizer"}
#: Their advice is about what is compiled or what it is given, so it holds wherever the line is.
_CURED_BY_THE_CALLER = ("optimizer", "ddp-wrapper", "backward", "failed-assertion", "exception")
_HINT = re.compile(r"^\s*Hint: (.*)$", re.MULTILINE)
_OBJECT_TYPE = re.compile(r"(?:UserDefined\w+|TensorWithTFOverride)Variable\((?:<class '[\w.<>]*?)?(\w+)(?:'>)?\)")


class Explanation(NamedTuple):
    cause: str
    reason: str
    advice: str


def explain(graph_break: GraphBreak, holder: Frame, traced_modules: Collection[str]) -> Explanation:
    """`holder` is the innermost function that is neither torch's nor Python's own."""
    off, stack = patches_off(), describe_stack(graph_break.stack)
    library = None if is_users(holder) else library_of(holder.file)
    library = None if library in ("torch", STANDARD_LIBRARY, OWN_PACKAGE) else library
    phrases = _phrases(holder.function, off)
    if graph_break.refusal is not None:
        cause, happened, remedy = graph_break.refusal
        is_for_its_author = library is not None and cause.topic is Topic.SUBCLASS
        advice = IN_A_LIBRARY.format(library=library) if is_for_its_author else f"{remedy}."
        found = Explanation(_CAUSE_OF_TOPIC.get(cause.topic, "patch-limit"), happened, advice)
    elif untraced := _subclass(graph_break, off):
        return untraced
    else:
        found = _in_a_model(holder) or _common(graph_break, phrases, library) or _unknown(graph_break, holder, library)
    cures = cures_for(f"{graph_break.message}\n{stack}", traced_modules)
    if cures := [patch for patch in cures if f"`{patch.name}`" not in found.advice]:
        return found._replace(
            advice=switch_on(cures) if library else f"{switch_on(cures)} Failing that: {found.advice}"
        )
    return found


def _can_be_an_operator(function: str) -> bool:
    """A module's `forward`, a special method and a function without a name cannot take `opaque` as they are."""
    return function != "forward" and not function.startswith(("__", "<"))


def _phrases(function: str, off: Sequence[PatchStatus]) -> dict[str, str]:
    defer = "Set `DYNAMO_SUBCLASS_FIX_DEFER_OUTPUT=1`, or pass `fullgraph=True`, to emit output after the graph."
    if deferring := [patch for patch in off if patch.name == "deferred-output"]:
        defer = f"{switch_on(deferring)} {defer}"
    dont_skip = " To have it traced all the same, put `@torch._dynamo.dont_skip_tracing` on its caller."
    can_trace_skipped = hasattr(torch._dynamo, "dont_skip_tracing")
    named = f"`{function}`" if _can_be_an_operator(function) else "a new function that holds just this step"
    return {"function": named, "defer": defer, "dont_skip": dont_skip if can_trace_skipped else ""}


def _subclass(graph_break: GraphBreak, off: Sequence[PatchStatus]) -> Explanation | None:
    tracing = [patch for patch in off if patch.name == "subclass-tracing"]
    named = [name for name in _OBJECT_TYPE.findall(graph_break.message) if name in _subclass_names(torch.Tensor)]
    if not (tracing and named):
        return None
    reason = f"Dynamo does not trace the tensor subclass `{named[0]}` as a tensor"
    return Explanation("tensor-subclass", reason, switch_on(tracing))


def _subclass_names(base: type) -> set[str]:
    subclasses: list[type] = type.__subclasses__(base)
    names = {name for subclass in subclasses for name in (subclass.__name__, *_subclass_names(subclass))}
    return names - {"Parameter"}


def _in_a_model(holder: Frame) -> Explanation | None:
    line = describe_stack([holder])
    found = (cause for cause in MODEL_CAUSES if re.search(cause.pattern, line))
    return next((Explanation(cause.name, cause.reason, cause.advice) for cause in found), None)


def _common(graph_break: GraphBreak, phrases: dict[str, str], library: str | None) -> Explanation | None:
    in_libraries = itertools.takewhile(lambda frame: not is_users(frame), reversed(graph_break.stack))
    # Hints are left out, as they mention other causes.
    lines = [_HINT.sub("", graph_break.message), *(f"via {frame.file}" for frame in in_libraries)]
    evidence = "\n".join(lines).replace("\\", "/").replace("(e.g. _warnings.warn)", "")
    for cause in DYNAMO_CAUSES:
        if match := re.search(cause.pattern, evidence):
            reason = cause.reason.format(what=next(filter(None, match.groups()), ""))
            is_beyond_reach = library is not None and cause.name not in _CURED_BY_THE_CALLER
            advice = f"{cause.from_outside} {IN_A_LIBRARY}".strip() if is_beyond_reach else cause.advice
            return Explanation(cause.name, reason, advice.format(library=library, **phrases))
    return None


def _unknown(graph_break: GraphBreak, holder: Frame, library: str | None) -> Explanation:
    explanation = re.search(r"Explanation: (\S.*)", graph_break.message)
    summary = explanation[1] if explanation else f"Dynamo cannot trace this: {first_line(graph_break.message)}"
    if library is not None:
        return Explanation("other", summary.rstrip(". "), IN_A_LIBRARY.format(library=library))
    advice = UNKNOWN_ADVICE
    if _can_be_an_operator(holder.function) and is_users(holder):
        advice += UNKNOWN_AS_OPERATOR.format(function=f"`{holder.function}`")
    hints = [f"Dynamo's hint: {hint}" for hint in _HINT.findall(graph_break.message)[:1]]
    return Explanation("other", summary.rstrip(". "), " ".join([advice, *hints]))
