"""A dispatch mode for use while the program runs."""

from __future__ import annotations

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode


class OwnThreadsMode(TorchDispatchMode):
    """Torch's modes also save and restore flags of the process, which threads that overlap would leave set."""

    def __enter__(self) -> Any:
        _push_mode(self)
        return self

    def __exit__(self, *_: object) -> None:
        _pop_mode()
