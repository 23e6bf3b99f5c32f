"""Runs a child to its end, and passes on the signals that were meant for it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM")
_ASKS_TO_END = _NAMES[:4]
_PR_SET_PDEATHSIG = 1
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
        self._handlers = {number: signal.signal(number, self._relay) for number in _RELAYED}
        self._witness = _start_witness()
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        self._witness.communicate()

    def run(self, command: Sequence[str], environment: Mapping[str, str], **streams: Any) -> int:
        """The exit status, or the negated number of the signal that ended the child."""
        sys.stdout.flush()
        prepare = self._prepare_child if os.name == "posix" else None
        self._child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=prepare, **streams)
        if self.interrupted_by is not None:  # It came while there was no child to relay it to.
            self._child.send_signal(self.interrupted_by)
        try:
            return self._child.wait()
        finally:
            self._child = None

    def _prepare_child(self) -> None:
        """A signal that was ignored, as under nohup, stays so. `kill -9` cannot be relayed, so Linux is asked to."""
        for number, handler in self._handlers.items():
            if handler is signal.SIG_IGN:
                signal.signal(number, handler)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def _relay(self, number: int, frame: object) -> None:
        if signal.Signals(number).name in _ASKS_TO_END and self._handlers[number] is not signal.SIG_IGN:
            self.interrupted_by = number
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._witness.wait(timeout=0.25)
        is_for_the_group = self._witness.returncode is not None
        if is_for_the_group:
            dead, self._witness = self._witness, _start_witness()
            dead.communicate()
        if self._child is not None and not (is_for_the_group and _is_in_our_group(self._child)):
            self._child.send_signal(number)


def _is_in_our_group(child: subprocess.Popen[bytes]) -> bool:
    """A program that starts a group of its own leaves ours, where under `python` it would have stayed its leader."""
    with contextlib.suppress(ProcessLookupError):  # It has ended.
        return os.name != "posix" or os.getpgid(child.pid) == os.getpgrp()
    return True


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
