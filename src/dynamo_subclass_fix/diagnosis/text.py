"""A report as text for people."""

from __future__ import annotations

import itertools
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from dynamo_subclass_fix.diagnosis.places import short_path

if TYPE_CHECKING:
    from dynamo_subclass_fix.diagnosis.report import Break, DdpSplit, Fallback, Located, Recompile, Report

_BOLD, _DIM, _RED, _GREEN, _YELLOW = "1", "2", "1;31", "1;32", "1;33"
_EFFECTS = {"error": "raised an error", "eager": "sends code to eager", "split": "splits the graph"}
_GUARDS_SHOWN = 3
_NOTHING_COMPILED = (
    "No function with tensor operations reached the compiler. `torch.compile` only compiles when its result is "
    "called, and does nothing if TORCHDYNAMO_DISABLE is set."
)
_SEPARATE_GRAPHS = "The graphs belong to functions or modules that were compiled separately."
_LEFT_OUT = "What the program compiled under `disabled()` or after `revert()` is left out on both sides."
_DDP = (
    "These are not graph breaks. DDP cuts a traced graph at its gradient buckets so that communication overlaps the "
    "backward pass. `torch._dynamo.config.optimize_ddp = False` keeps it whole, at the cost of that overlap. "
    'The warning "Some buckets were extended" is harmless: a piece that would have had no output took a few more '
    "operators. It matters only if too few pieces are left for communication to overlap."
)


class Style(NamedTuple):
    width: int = 100
    colour: bool = False

    def paint(self, words: str, code: str) -> str:
        return f"\x1b[{code}m{words}\x1b[0m" if self.colour else words

    def wrap(self, words: str, indent: int = 0, width: int | None = None) -> list[str]:
        """Code in backquotes stays on one line, so that it can be copied."""
        glued = re.sub(r"`[^`]{1,60}`", lambda code: code[0].replace(" ", "\0"), words)
        lines = textwrap.wrap(glued, (width or self.width) - indent, break_long_words=False, break_on_hyphens=False)
        return [" " * indent + line.replace("\0", " ") for line in lines]


_PLAIN = Style()


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def first_line(message: str, limit: int = 240) -> str:
    line = message.strip().partition("\n")[0]
    return line if len(line) <= limit else f"{line[:limit]}..."


def verdict(report: Report) -> str:
    if report.error is not None:
        return f"No verdict: {first_line(report.error)}."
    breaks = "no breaks"
    if report.breaks:
        causes = len({found.reason for found in report.breaks if found.follows is None})
        breaks = f"{counted(len(report.breaks), 'break')} from {counted(causes, 'cause')}"
    if report.one_graph:
        parts = ["One graph and no breaks"]
    elif report.graphs:
        parts = [f"{counted(report.graphs, 'graph')} and {breaks}"]
    else:
        parts = ["Nothing was compiled", *([breaks] if report.breaks else [])]
    if report.fallbacks:
        parts.append(f"{counted(len(report.fallbacks), 'function')} not compiled in full")
    if report.recompiles:
        parts.append(counted(len(report.recompiles), "recompilation"))
    if any(fallback.cause == "recompile-limit" for fallback in report.fallbacks):
        parts.append("the cache limit was hit")
    if (pieces := max((split.pieces for split in report.ddp_splits), default=1)) > 1:
        parts.append(f"DDP cuts {'it' if report.graphs == 1 else 'a graph'} into {pieces} pieces")
    scope = f" (per process, the worst of {report.processes})" if report.processes > 1 else ""
    if report.program_failed and report.graphs and not report.breaks:  # That would read as a success.
        parts[0] = f"The program failed. Until then: {parts[0][0].lower()}{parts[0][1:]}"
    return f"{'; '.join(parts)}{scope}."


def render(report: Report, style: Style = _PLAIN, label: str = "", stock: Report | None = None) -> str:
    """`label` goes before the verdict. With `stock`, the two are also shown side by side."""
    is_bad = report.breaks or report.fallbacks or report.error or report.program_failed
    colour = _GREEN if report.one_graph else _RED if is_bad else _YELLOW
    lines = [style.paint(label + report.verdict, colour)]
    if not (is_bad or report.recompiles or report.one_graph):
        lines += style.wrap(_SEPARATE_GRAPHS if report.graphs else _NOTHING_COMPILED)
    if report.frames_left_out:
        lines += style.wrap(_LEFT_OUT)
    sections = {
        "Compared with stock torch": [] if stock is None else list(_side_by_side(stock, report, style)),
        "Graph breaks, worst first": list(_breaks(report.breaks, style)),
        "Not compiled": [line for fallback in report.fallbacks for line in _fallback(fallback, style)],
        "Recompilations": list(_recompiles(report.recompiles, style)),
        "Splits made by DDP": list(_ddp_splits(report.ddp_splits, style)),
        "Patches": list(_patches(report, style)),
    }
    for title, body in sections.items():
        if body:
            lines += ["", style.paint(title, _BOLD), *(body if body[-1] else body[:-1])]
    return "\n".join(lines)


def _where(place: Break | Located) -> str:
    return f"{short_path(place.file)}:{place.line}"


def _heading(place: Break | Located, words: str, style: Style) -> str:
    return f"  {style.paint(_where(place), _BOLD)} in {place.function}: {words}"


def _reason_and_advice(finding: Break | Fallback | Recompile, style: Style) -> list[str]:
    return [*style.wrap(f"Why: {finding.reason.rstrip('.')}.", 4), *style.wrap(f"What to do: {finding.advice}", 4), ""]


def _breaks(breaks: Sequence[Break], style: Style) -> Iterator[str]:
    lines = Counter((found.file, found.line, found.library) for found in breaks)
    causes = {found.place: found for found in reversed(breaks) if found.follows is None}
    for found in (found for found in breaks if found.follows not in causes):
        yield from _break(found, style, shares_line=lines[found.file, found.line, found.library] > 1)
        if effects := [later for later in breaks if causes.get(later.follows or "") is found]:
            yield from style.wrap("Met only after that break, and likely to go with it:", 4)
            for later in effects:
                place = later.library or later
                yield from style.wrap(f"{_where(place)} in {place.function}: {first_line(later.reason, 100)}", 6)
            yield ""


def _break(found: Break, style: Style, shares_line: bool) -> Iterator[str]:
    met = "once" if found.count == 1 else f"{found.count} times"
    if shares_line and found.columns:
        met += f", in columns {found.columns[0] + 1} to {found.columns[1]}"
    yield _heading(found, f"{_EFFECTS[found.effect]}, met {met}", style)
    if found.source:
        yield f"      {style.paint(found.source, _DIM)}"
    if found.library is not None:
        yield f"    inside {_where(found.library)} in {found.library.function}"
        if found.library.source:
            yield f"      {style.paint(found.library.source, _DIM)}"
    yield from _reason_and_advice(found, style)


def _fallback(fallback: Fallback, style: Style) -> Iterator[str]:
    yield _heading(fallback, "failed to compile" if fallback.cause == "error" else "runs eagerly from here", style)
    yield from _reason_and_advice(fallback, style)


def _recompiles(recompiles: Sequence[Recompile], style: Style) -> Iterator[str]:
    for same_reason in _commonest_first(recompiles, lambda recompile: recompile.reason):
        for group in _commonest_first(same_reason, _where):
            yield _heading(group[0], f"recompiled {'once' if len(group) == 1 else f'{len(group)} times'}", style)
            guards = list(dict.fromkeys(recompile.guard for recompile in group))
            yield from (f"      failed guard: {guard}" for guard in guards[:_GUARDS_SHOWN])
            if len(guards) > _GUARDS_SHOWN:
                yield f"      and {len(guards) - _GUARDS_SHOWN} more"
        yield from _reason_and_advice(same_reason[0], style)


def _commonest_first(recompiles: Sequence[Recompile], key: Callable[[Recompile], str]) -> list[list[Recompile]]:
    groups: dict[str, list[Recompile]] = {}
    for recompile in recompiles:
        groups.setdefault(key(recompile), []).append(recompile)
    return sorted(groups.values(), key=len, reverse=True)


def _ddp_splits(splits: Sequence[DdpSplit], style: Style) -> Iterator[str]:
    for split in splits:
        words = f"{counted(split.pieces, 'piece')}, for buckets of {split.bucket_cap_bytes / 2**20:g} MB"
        extended = f"; {counted(split.extended_buckets, 'bucket')} extended" if split.extended_buckets else ""
        yield _heading(split, words + extended, style)
    if splits:
        yield from style.wrap(_DDP, 4)


def _patches(report: Report, style: Style) -> Iterator[str]:
    if report.patches:
        yield from style.wrap(f"used: {', '.join(patch.name for patch in report.patches if patch.used) or 'none'}", 2)
    off: dict[str, list[str]] = {}
    for patch in report.patches:
        if patch.state in ("skipped", "failed"):
            off.setdefault(patch.reason, []).append(patch.name)
    for reason, names in off.items():
        yield from style.wrap(f"off: {'all' if len(names) == len(report.patches) else ', '.join(names)} ({reason})", 2)


def _side_by_side(stock: Report, patched: Report, style: Style) -> Iterator[str]:
    width = (style.width - 5) // 2
    left, right = _column("stock torch", stock, style, width), _column("with the patches", patched, style, width)
    for left_part, right_part in zip(left, right):
        for cells in itertools.zip_longest(left_part, right_part, fillvalue=""):
            yield f"  {cells[0]:{width}} | {cells[1]}".rstrip()


def _column(title: str, report: Report, style: Style, width: int) -> list[list[str]]:
    def bullet(words: str) -> list[str]:
        first, *rest = style.wrap(words, 2, width)
        return [f"-{first[1:]}", *rest]

    causes = []
    for reason in dict.fromkeys(found.reason for found in report.breaks):
        causes += bullet(reason)
        for where in dict.fromkeys(_where(found.library or found) for found in report.breaks if found.reason == reason):
            causes.append(f"    {where if len(where) <= width - 4 else '...' + where[7 - width :]}")
    for fallback in report.fallbacks:
        if not fallback.cause.startswith("break"):
            causes += bullet(f"`{fallback.function}`: {fallback.reason}")
    return [[title, "-" * width], style.wrap(report.verdict, 0, width), causes]
