"""Keeps a process's report on disk as it grows, so that it outlives a crash, a signal or `os._exit`."""

from __future__ import annotations

import atexit
import json
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING

from dynamo_subclass_fix.diagnosis.combining import combine
from dynamo_subclass_fix.diagnosis.compile_events import Outcome
from dynamo_subclass_fix.diagnosis.report import Report
from dynamo_subclass_fix.diagnosis.watching import listen
from dynamo_subclass_fix.patching.import_hook import ImportHook
from dynamo_subclass_fix.switches import registry

if TYPE_CHECKING:
    from dynamo_subclass_fix.diagnosis.collector import Collector


class Recorder:
    """Starts when the program imports Dynamo, since programs set environment variables before they import torch."""

    def __init__(self, folder: str, comparing: bool) -> None:
        self._folder, self._comparing = Path(folder), comparing
        self._process: int | None = None
        self._name = ""
        self._collector: Collector | None = None

    def open(self) -> None:
        ImportHook({"torch._dynamo"}, self._start).install()

    def _start(self) -> None:
        try:
            listen(self._add)
        except Exception as error:  # noqa: BLE001 - it becomes the verdict; the program's import must go on
            self._write(f"unwatched-{os.getpid()}", Report(error=f"{type(error).__name__}: {error}"))
        else:
            atexit.register(self._finish)

    def _add(self, outcome: Outcome) -> None:
        from dynamo_subclass_fix.diagnosis.collector import Collector

        if self._collector is None or self._process != os.getpid():  # A forked worker keeps a report of its own.
            self._process, self._name = os.getpid(), f"{time.time_ns()}-{os.getpid()}"
            self._collector = Collector(Report(), count_earlier_uses=True)
        if self._comparing and not registry.switched_on:  # It would be stock torch on both sides.
            self._collector.report.frames_left_out += 1
        else:
            self._collector.add(outcome)
        self._write(self._name, self._collector.report)

    def _finish(self) -> None:
        if self._collector is not None and self._process == os.getpid():
            self._collector.refresh_patches()
            self._write(self._name, self._collector.report)

    def _write(self, name: str, report: Report) -> None:
        if self._folder.is_dir():  # It is gone for a worker that outlives the program.
            draft = self._folder / f"{name}.draft"
            draft.write_text(json.dumps(report.to_dict()), encoding="utf-8")
            draft.replace(draft.with_suffix(".json"))


def read_recordings(folder: str) -> Report:
    files = sorted(Path(folder).glob("*.json"))
    return combine([Report.from_dict(json.loads(file.read_text(encoding="utf-8"))) for file in files])
