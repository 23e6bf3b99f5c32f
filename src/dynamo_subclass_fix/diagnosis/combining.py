"""One report for a program that compiled in several processes."""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypeVar

from dynamo_subclass_fix.diagnosis.report import Break, PatchUse, Report

Record = TypeVar("Record")


def combine(reports: Sequence[Report]) -> Report:
    """Workers mostly repeat each other, so each finding stands once and each number is the largest of any worker."""
    active = [report for report in reports if report.graphs or report.breaks or report.fallbacks or report.error]
    if len(active) < 2:
        return (active or reports or [Report()])[0]
    breaks: dict[object, Break] = {}
    for found in sorted((b for report in active for b in report.breaks), key=Break.severity, reverse=True):
        breaks.setdefault((found.file, found.line, found.library, tuple(found.columns or ()), found.cause), found)
    patches: dict[str, PatchUse] = {}
    for patch in (patch for report in active for patch in report.patches):
        if patch.used or patch.name not in patches:
            patches[patch.name] = patch
    return Report(
        graphs=max(report.graphs for report in active),
        breaks=list(breaks.values()),
        fallbacks=_union(report.fallbacks for report in active),
        recompiles=_union(report.recompiles for report in active),
        ddp_splits=_union(report.ddp_splits for report in active),
        patches=list(patches.values()),
        torch_version=active[0].torch_version,
        processes=len(active),
        frames_left_out=max(report.frames_left_out for report in reports),
        error=next((report.error for report in active if report.error), None),
    )


def _union(groups: Iterable[list[Record]]) -> list[Record]:
    return list(functools.reduce(operator.or_, map(Counter, groups)).elements())
