"""Runs a child to its end, and passes on the signals that were meant for it."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_RELAYED = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_WITNESS = "import os, signal; signal.signal(signal.SIGINT, signal.SIG_DFL); os.read(0, 1)"


class Supervisor:
    """While it is open, no signal that can be relayed ends this process, so the report always gets written.

    Ctrl-C and torchrun signal the whole process group, and `kill` only this process. Relaying the first kind would
    interrupt the program twice, the second time in its clean-up. An idle process in the group tells them apart:
    it dies of the first kind only.
    """

    def __init__(self) -> None:
        #: The last signal that asked the program to end.
        self.interrupted_by: int | None = None
        self._child: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Supervisor:
        self._witness = _start_witness()
        # A signal that is ignored, as under nohup, stays so for the child.
        numbers = [number for number in _RELAYED if signal.getsignal(number) is not signal.SIG_IGN]
        self._handlers = {number: signal.signal(number, self._relay) for number in numbers}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        self._witness.communicate()

    def run(self, command: Sequence[str], environment: Mapping[str, str], **streams: Any) -> int:
        """The exit status, or the negated number of the signal that ended the child."""
        sys.stdout.flush()
        self._child = subprocess.Popen(command, env=environment, close_fds=False, **streams)
        if self.interrupted_by is not None:  # It came while there was no child to relay it to.
            self._child.send_signal(self.interrupted_by)
        try:
            return self._child.wait()
        finally:
            self._child = None

    def _relay(self, number: int, frame: object) -> None:
        if not signal.Signals(number).name.startswith("SIGUSR"):
            self.interrupted_by = number
        try:
            self._witness.wait(timeout=0.25)
        except subprocess.TimeoutExpired:
            if self._child is not None:
                self._child.send_signal(number)
        else:
            dead, self._witness = self._witness, _start_witness()
            dead.communicate()


def _start_witness() -> subprocess.Popen[bytes]:
    command = [sys.executable, "-I", "-S", "-c", _WITNESS]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def end_like_child(status: int) -> int:
    """Die of the signal that ended the child, if one did: shells and launchers tell that from an exit."""
    if status >= 0:
        return status
    import resource

    sys.stdout.flush()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The child's core dump is the one to keep.
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    os.kill(os.getpid(), -status)
    return 128 - status
