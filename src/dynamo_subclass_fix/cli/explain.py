"""`explain`: run the program under watch, then print and store the report."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import NamedTuple

from dynamo_subclass_fix.cli import output
from dynamo_subclass_fix.cli.errors import UsageError
from dynamo_subclass_fix.cli.program import add_program_arguments, command_for, environment_for
from dynamo_subclass_fix.cli.supervisor import Supervisor, end_like_child
from dynamo_subclass_fix.diagnosis import text
from dynamo_subclass_fix.diagnosis.compile_events import why_unwatchable
from dynamo_subclass_fix.diagnosis.recording import read_recordings
from dynamo_subclass_fix.diagnosis.report import Report
from dynamo_subclass_fix.patching.settings import MODE_VARIABLE
from dynamo_subclass_fix.patching.versions import installed_version

_STANDARD_ERROR = 2
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


class _Run(NamedTuple):
    report: Report
    #: None if it never started.
    status: int | None

    def to_dict(self) -> dict[str, object]:
        return {**self.report.to_dict(), "exit_status": self.status}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--json FILE] [--compare] [--max-breaks N] (script.py | -m module) [args ...]"
    parser.add_argument("--json", metavar="FILE", help="also write the report there; each rank adds its number")
    parser.add_argument("--compare", action="store_true", help="run the program on stock torch first, and show both")
    parser.add_argument("--max-breaks", metavar="N", type=_count, help="exit with status 1 if there are more breaks")
    add_program_arguments(parser)


def run(args: argparse.Namespace) -> int:
    command, rank = command_for(args), _rank()
    if (problem := why_unwatchable()) is not None:
        raise UsageError(problem)
    if args.compare and rank is not None and "TORCHELASTIC_RUN_ID" in os.environ:
        # The second run would find the first run's addresses in torchrun's store.
        raise UsageError("ranks cannot meet twice in one launch: use `explain --compare -m torch.distributed.run ...`")
    path = None if args.json is None else output.checked_report_path(args.json, rank, program=args.program)

    with Supervisor() as supervisor:
        stock = _run_stock(supervisor, command) if args.compare else None
        if supervisor.interrupted_by is None:
            patched = _run_watched(supervisor, command, comparing=args.compare)
        else:
            patched = _Run(Report(error="interrupted before the run with the patches"), None)
        failure = _failure(patched.report, args.max_breaks)
        stored = {**patched.to_dict(), "rank": rank, "stock": stock and stock.to_dict()}
        is_stored = path is None or output.store(stored, path)
        output.show(_describe(patched, stock, rank, failure))
    status = -(supervisor.interrupted_by or 0) if patched.status is None else patched.status
    return end_like_child(status) or (2 if not is_stored else 1 if failure else 0)


def _count(word: str) -> int:
    if not word.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, 0 or more, not {word!r}")
    return int(word)


def _rank() -> int | None:
    """This process's rank, if torchrun or the like started several."""
    for variables in _RANK_VARIABLES:
        rank, size = (os.environ.get(name, "") for name in variables)
        if rank.isdecimal() and size.isdecimal():
            return int(rank) if int(size) > 1 else None
    return None


def _run_stock(supervisor: Supervisor, command: Sequence[str]) -> _Run:
    # It goes first, so that the files which the program leaves are those of the run with the patches.
    print("dynamo-subclass-fix: running on stock torch", file=sys.stderr, flush=True)
    stock = _run_watched(supervisor, command, comparing=True, stock=True)
    if supervisor.interrupted_by is None:
        print("dynamo-subclass-fix: running with the patches", file=sys.stderr, flush=True)
    return stock


def _run_watched(supervisor: Supervisor, command: Sequence[str], comparing: bool, stock: bool = False) -> _Run:
    variables = {MODE_VARIABLE: "off"} if stock else {}
    streams = {"stdin": subprocess.DEVNULL, "stdout": _STANDARD_ERROR} if stock else {}
    with tempfile.TemporaryDirectory(prefix="dynamo-subclass-fix-") as recordings:
        status = supervisor.run(command, {**environment_for(recordings, comparing), **variables}, **streams)
        report = read_recordings(recordings)
    report.torch_version = report.torch_version or installed_version("torch")
    report.program_failed = bool(status)
    return _Run(report, status)


def _failure(report: Report, max_breaks: int | None) -> str | None:
    if max_breaks is not None and report.error is not None:
        return "The breaks could not be counted, so --max-breaks fails."
    if max_breaks is not None and len(report.breaks) > max_breaks:
        return f"{text.counted(len(report.breaks), 'break')} found, but --max-breaks allows {max_breaks}."
    return None


def _describe(patched: _Run, stock: _Run | None, rank: int | None, failure: str | None) -> str:
    label = "" if rank is None else f"Rank {rank}: "
    report = text.render(patched.report, output.terminal_style(), label, stock and stock.report)
    notes = [_ending("On stock torch the program", stock), _ending("The program", patched), failure]
    return "\n\n".join([report, *filter(None, notes)])


def _ending(subject: str, finished: _Run | None) -> str | None:
    if finished is None or not finished.status:
        return None
    how = f"exited with status {finished.status}" if finished.status > 0 else f"was ended by signal {-finished.status}"
    return f"{subject} {how}; the report covers what ran until then."
