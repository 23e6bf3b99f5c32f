"""Looking over Dynamo's shoulder for a short stretch of a trace."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.schemas import Args, Kwargs, OperatorCall
from dynamo_subclass_fix.torch_api.trackers import Translator


@contextlib.contextmanager
def watching(owner: object, name: str, wrapper: Callable[..., object]) -> Iterator[None]:
    watch = Seams()  # It would slow down all other tracing if it stayed.
    watch.wrap(owner, name, wrapper)
    watch.commit()
    try:
        yield
    finally:
        watch.revert()


@contextlib.contextmanager
def noting_draws(tx: Translator) -> Iterator[list[bool]]:
    """For each operator that is traced in here, whether it draws random numbers."""
    draws: list[bool] = []

    def note(original: Callable[..., object], mode: object, *call: Any, **keywords: Any) -> object:
        draws.append(mode is tx.output.fake_mode and _draws(*call, **keywords))
        return original(mode, *call, **keywords)

    with watching(FakeTensorMode, "dispatch", note):
        yield draws


def _draws(operator: object, types: object, args: Args = (), kwargs: Kwargs | None = None) -> bool:
    return isinstance(operator, OpOverload) and OperatorCall(operator, args, kwargs or {}).draws_random_numbers()
