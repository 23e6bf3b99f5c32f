"""Puts one of Dynamo's refusals into plain words, and says what to do about it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch

from dynamo_subclass_fix.compat.compile_events import Refusal
from dynamo_subclass_fix.compat.compile_hooks import can_trace_skipped_functions
from dynamo_subclass_fix.diagnosis.causes import CAUSES, UNKNOWN_ADVICE
from dynamo_subclass_fix.diagnosis.places import OWN_PACKAGE, STANDARD_LIBRARY, is_users, library_of
from dynamo_subclass_fix.diagnosis.text import first_line
from dynamo_subclass_fix.patching.patch import PatchStatus, State
from dynamo_subclass_fix.switches import registry

_TRACING_PATCH = "subclass-tracing"
_DEFERRING_PATCH = "deferred-output"
# A reason and a remedy, as one line or in the layout of later releases.
_OWN_MESSAGES = (
    re.compile(rf"\b{OWN_PACKAGE}: (.+?)\. (.+)"),
    re.compile(rf"\b{OWN_PACKAGE}\n\s*Explanation: (.+?)\.?\n\s*Hint: (.+)"),
)
_HINT = re.compile(r"^\s*Hint: (.*)$", re.MULTILINE)
_OBJECT_TYPE = re.compile(r"(?:UserDefined\w+|TensorWithTFOverride)Variable\((?:<class '[\w.<>]*?)?(\w+)(?:'>)?\)")


class Explanation(NamedTuple):
    cause: str
    reason: str
    advice: str


def explain(refusal: Refusal, function: str) -> Explanation:
    """`function` is the name of the function that holds the refused instruction."""
    off = [patch for patch in registry.status() if patch.state in (State.SKIPPED, State.FAILED)]
    found = (
        _our_own(refusal) or _subclass(refusal, off) or _common(refusal, function, off) or _unknown(refusal, function)
    )
    advice = [found.advice]
    if found.cause != "tensor-subclass" and (relevant := [p for p in off if _concerns(p.name, refusal)]):
        advice.insert(0, f"{_switch_on(relevant)} Failing that:")
    library = library_of(refusal.stack[-1].file)
    if library not in (None, "torch", STANDARD_LIBRARY, OWN_PACKAGE) and found.cause != "tensor-subclass":
        advice.append(f"As the line is in {library}, you may have to avoid the option or the call that leads to it.")
    return found._replace(advice=" ".join(advice))


def _phrases(function: str, off: Sequence[PatchStatus]) -> dict[str, str]:
    defer = "Set `DYNAMO_SUBCLASS_FIX_DEFER_OUTPUT=1`, or pass `fullgraph=True`, to emit output after the graph."
    if deferring := [patch for patch in off if patch.name == _DEFERRING_PATCH]:
        defer = f"{_switch_on(deferring)} {defer}"
    dont_skip = " To have it traced all the same, put `@torch._dynamo.dont_skip_tracing` on its caller."
    return {
        "function": function,
        "defer": defer,
        "dont_skip": dont_skip if can_trace_skipped_functions() else "",
    }


def _our_own(refusal: Refusal) -> Explanation | None:
    for pattern in _OWN_MESSAGES:
        if match := pattern.search(refusal.message):
            return Explanation("patch-limit", match[1], f"{match[2][0].upper()}{match[2][1:].rstrip('. ')}.")
    return None


def _subclass(refusal: Refusal, off: Sequence[PatchStatus]) -> Explanation | None:
    tracing = [patch for patch in off if patch.name == _TRACING_PATCH]
    named = [name for name in _OBJECT_TYPE.findall(refusal.message) if name in _subclass_names(torch.Tensor)]
    if not (tracing and named):
        return None
    reason = f"Dynamo does not trace the tensor subclass `{named[0]}` as a tensor"
    return Explanation("tensor-subclass", reason, _switch_on(tracing))


def _subclass_names(base: type) -> set[str]:
    subclasses: list[type] = type.__subclasses__(base)
    names = {name for subclass in subclasses for name in (subclass.__name__, *_subclass_names(subclass))}
    return names - {"Parameter"}


def _common(refusal: Refusal, function: str, off: Sequence[PatchStatus]) -> Explanation | None:
    # Hints mention other causes.
    in_libraries = itertools.takewhile(lambda frame: not is_users(frame), reversed(refusal.stack))
    lines = [_HINT.sub("", refusal.message), *(f"via {frame.file}" for frame in in_libraries)]
    evidence = "\n".join(lines).replace("\\", "/").replace("(e.g. _warnings.warn)", "")
    for cause in CAUSES:
        if match := re.search(cause.pattern, evidence):
            reason = cause.reason.format(what=next(filter(None, match.groups()), ""))
            return Explanation(cause.name, reason, cause.advice.format(**_phrases(function, off)))
    return None


def _unknown(refusal: Refusal, function: str) -> Explanation:
    explanation = re.search(r"Explanation: (\S.*)", refusal.message)
    summary = explanation[1] if explanation else f"Dynamo cannot trace this: {first_line(refusal.message)}"
    hints = [f"Dynamo's hint: {hint}" for hint in _HINT.findall(refusal.message)[:1]]
    return Explanation("other", summary.rstrip(". "), " ".join([UNKNOWN_ADVICE.format(function=function), *hints]))


def _concerns(patch_name: str, refusal: Refusal) -> bool:
    """Whether the break lies in, or names, the code that a patch is for."""
    evidence = "\n".join([refusal.message, *(frame.file for frame in refusal.stack[-1:])]).replace("\\", "/")
    targets = [target for target in registry.patches[patch_name].targets if not re.match(r"torch($|\._)", target)]
    return any(re.search(rf"/{target.replace('.', '/')}(/|\.py)", evidence) for target in targets)


def _switch_on(patches: Sequence[PatchStatus]) -> str:
    names = ", ".join(f"`{patch.name}`" for patch in patches)
    reasons = "; ".join(dict.fromkeys(patch.reason for patch in patches))
    return f"Run with the {'patch' if len(patches) == 1 else 'patches'} {names}, now off ({reasons})."
