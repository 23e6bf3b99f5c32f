"""How a patch breaks the graph where it cannot vouch for eager's behaviour."""

from __future__ import annotations

import warnings
import weakref
from typing import NoReturn

from torch._dynamo import exc

from dynamo_subclass_fix.torch_api.causes import Cause, Refusal

_WARNED: weakref.WeakSet[type] = weakref.WeakSet()


class Refused(exc.Unsupported):
    """A graph break that carries its reason as data."""

    def __init__(self, message: str, refusal: Refusal | None = None) -> None:
        self.refusal = refusal  # `watch()` reads it as soon as torch's constructor has run.
        super().__init__(message)


def warn_of_eager_run(subject: type, reason: str) -> None:
    """For code that the compiler has failed on. `watch()` wraps this, so call it through its module."""
    warn_once(subject, reason)


def warn_once(subject: type, reason: str) -> None:
    text = f"dynamo_subclass_fix: code that uses a {subject.__name__} runs eagerly, as {reason}"
    if subject not in _WARNED:  # The functions that it calls are compiled next, and mostly fail alike.
        _WARNED.add(subject)
        warnings.warn(f"{text}. `python -m dynamo_subclass_fix explain` shows each such place.", stacklevel=2)


def break_graph(cause: Cause, happened: str, advice: str | None = None) -> NoReturn:
    """`happened` is a clause and `advice` a sentence, both without a full stop. The cause has the usual advice."""
    advice, title = advice or cause.advice, f"dynamo_subclass_fix: {cause.label}"
    if hasattr(exc, "format_graph_break_message"):
        message = exc.format_graph_break_message(title, cause.summary, f"{happened}.", [f"{advice}."])
    else:
        message = f"{title}: {happened}. {advice}."
    error = Refused(message, Refusal(cause, happened, advice))
    vars(error)["gb_type"] = title  # Newer releases count and log their breaks by this.
    raise error


def summary_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '').rstrip('. ')}"
