"""Which patches made a difference, for reports. A patch does nothing to be counted: its wrappers are observed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

uses: Counter[str] = Counter()
#: Calls are observed only while the compiler is being watched, so that nobody else pays for it.
is_observing = False


def call_observed(
    patch: str, wrapper: Callable[..., object], beneath: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    """Call a wrapper, and count a use unless it only passed its arguments on and handed the result or error back."""
    given = set(map(id, (*args, *kwargs.values())))
    is_passed_on = False
    received: object = None
    returned: object = None

    def original(*passed: object, **keywords: object) -> object:
        nonlocal is_passed_on, received
        is_passed_on = given.issubset(map(id, (*passed, *keywords.values())))
        try:
            received = beneath(*passed, **keywords)
        except BaseException as error:
            received = type(error)  # The error itself would keep its frames alive.
            raise
        return received

    try:
        returned = wrapper(original, *args, **kwargs)
        return returned
    except BaseException as error:
        returned = type(error)
        raise
    finally:
        if not is_passed_on or returned is not received:
            uses[patch] += 1
