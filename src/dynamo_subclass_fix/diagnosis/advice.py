"""Puts one of Dynamo's breaks into plain words, and says what to do about it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch

from dynamo_subclass_fix.diagnosis.compile_events import GraphBreak
from dynamo_subclass_fix.diagnosis.dynamo_causes import DYNAMO_CAUSES, UNKNOWN_ADVICE
from dynamo_subclass_fix.diagnosis.places import OWN_PACKAGE, STANDARD_LIBRARY, is_users, library_of
from dynamo_subclass_fix.diagnosis.text import first_line
from dynamo_subclass_fix.patching.patch import PatchStatus, State
from dynamo_subclass_fix.switches import registry
from dynamo_subclass_fix.torch_api.causes import Topic

#: A report's `cause` for the refusals of each topic, which its `refusal` tells apart.
_CAUSE_OF_TOPIC = {Topic.OUTPUT: "undeferrable-output", Topic.QUANTISER: "fake-quantizer"}
_HINT = re.compile(r"^\s*Hint: (.*)$", re.MULTILINE)
_OBJECT_TYPE = re.compile(r"(?:UserDefined\w+|TensorWithTFOverride)Variable\((?:<class '[\w.<>]*?)?(\w+)(?:'>)?\)")


class Explanation(NamedTuple):
    cause: str
    reason: str
    advice: str


def explain(graph_break: GraphBreak, function: str) -> Explanation:
    """`function` is the name of the function that holds the instruction which Dynamo would not trace."""
    off = [patch for patch in registry.status() if patch.state in (State.SKIPPED, State.FAILED)]
    if graph_break.refusal is not None:
        cause, happened, remedy = graph_break.refusal
        found = Explanation(_CAUSE_OF_TOPIC.get(cause.topic, "patch-limit"), happened, f"{remedy}.")
    elif untraced := _subclass(graph_break, off):
        return untraced
    else:
        found = _common(graph_break, function, off) or _unknown(graph_break, function)
    advice = [found.advice]
    if relevant := [patch for patch in off if _concerns(patch.name, graph_break)]:
        advice.insert(0, f"{_switch_on(relevant)} Failing that:")
    library = library_of(graph_break.stack[-1].file)
    if library not in (None, "torch", STANDARD_LIBRARY, OWN_PACKAGE):
        advice.append(f"As the line is in {library}, you may have to avoid the option or the call that leads to it.")
    return found._replace(advice=" ".join(advice))


def _phrases(function: str, off: Sequence[PatchStatus]) -> dict[str, str]:
    defer = "Set `DYNAMO_SUBCLASS_FIX_DEFER_OUTPUT=1`, or pass `fullgraph=True`, to emit output after the graph."
    if deferring := [patch for patch in off if patch.name == "deferred-output"]:
        defer = f"{_switch_on(deferring)} {defer}"
    dont_skip = " To have it traced all the same, put `@torch._dynamo.dont_skip_tracing` on its caller."
    can_trace_skipped = hasattr(torch._dynamo, "dont_skip_tracing")
    return {"function": function, "defer": defer, "dont_skip": dont_skip if can_trace_skipped else ""}


def _subclass(graph_break: GraphBreak, off: Sequence[PatchStatus]) -> Explanation | None:
    tracing = [patch for patch in off if patch.name == "subclass-tracing"]
    named = [name for name in _OBJECT_TYPE.findall(graph_break.message) if name in _subclass_names(torch.Tensor)]
    if not (tracing and named):
        return None
    reason = f"Dynamo does not trace the tensor subclass `{named[0]}` as a tensor"
    return Explanation("tensor-subclass", reason, _switch_on(tracing))


def _subclass_names(base: type) -> set[str]:
    subclasses: list[type] = type.__subclasses__(base)
    names = {name for subclass in subclasses for name in (subclass.__name__, *_subclass_names(subclass))}
    return names - {"Parameter"}


def _common(graph_break: GraphBreak, function: str, off: Sequence[PatchStatus]) -> Explanation | None:
    in_libraries = itertools.takewhile(lambda frame: not is_users(frame), reversed(graph_break.stack))
    # Hints are left out, as they mention other causes.
    lines = [_HINT.sub("", graph_break.message), *(f"via {frame.file}" for frame in in_libraries)]
    evidence = "\n".join(lines).replace("\\", "/").replace("(e.g. _warnings.warn)", "")
    for cause in DYNAMO_CAUSES:
        if match := re.search(cause.pattern, evidence):
            reason = cause.reason.format(what=next(filter(None, match.groups()), ""))
            return Explanation(cause.name, reason, cause.advice.format(**_phrases(function, off)))
    return None


def _unknown(graph_break: GraphBreak, function: str) -> Explanation:
    explanation = re.search(r"Explanation: (\S.*)", graph_break.message)
    summary = explanation[1] if explanation else f"Dynamo cannot trace this: {first_line(graph_break.message)}"
    hints = [f"Dynamo's hint: {hint}" for hint in _HINT.findall(graph_break.message)[:1]]
    return Explanation("other", summary.rstrip(". "), " ".join([UNKNOWN_ADVICE.format(function=function), *hints]))


def _concerns(patch_name: str, graph_break: GraphBreak) -> bool:
    """Whether the break lies in, or names, the code that a patch is for."""
    evidence = "\n".join([graph_break.message, *(frame.file for frame in graph_break.stack[-1:])]).replace("\\", "/")
    targets = [target for target in registry.patches[patch_name].targets if not re.match(r"torch($|\._)", target)]
    return any(re.search(rf"/{target.replace('.', '/')}(/|\.py)", evidence) for target in targets)


def _switch_on(patches: Sequence[PatchStatus]) -> str:
    names = ", ".join(f"`{patch.name}`" for patch in patches)
    reasons = "; ".join(dict.fromkeys(patch.reason for patch in patches))
    return f"Run with the {'patch' if len(patches) == 1 else 'patches'} {names}, now off ({reasons})."
