"""Functions that take one item at a time, as Python's do. Dynamo inlines them in place of its own models.

They use only `for` and `yield`, since torch 2.4 cannot catch `StopIteration`.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any


def contains(items: Iterable[object], wanted: object) -> bool:
    return _any(item == wanted for item in items)


def next_or_default(iterator: Iterator[object], default: object) -> object:
    for item in iterator:
        return item
    return default


def rest_of(iterator: Iterator[object]) -> list[object]:
    items: list[object] = []
    extend(items, iterator)
    return items


def flip(tensor: Any) -> object:
    return tensor.flip(0) if tensor.dim() else tensor


def extend(target: Any, items: Iterable[object]) -> None:
    for item in items:
        target.append(item)


def add_each(target: set[object], items: Iterable[object]) -> None:
    for item in items:
        target.add(item)


def set_each(target: dict[object, object], pairs: Iterable[tuple[object, object]]) -> None:
    for key, value in pairs:
        target[key] = value


def _any(items: Iterable[object]) -> bool:
    for item in items:  # noqa: SIM110 - this stands in for `any`
        if item:
            return True
    return False


def _all(items: Iterable[object]) -> bool:
    return not _any(not item for item in items)


def _chain(*parts: Iterable[Any]) -> Iterator[Any]:
    return _flatten(parts)


def _flatten(parts: Iterable[Iterable[Any]]) -> Iterator[Any]:
    return (item for part in parts for item in part)


def _enumerate(iterable: Iterable[object], start: int = 0) -> Iterator[tuple[int, object]]:
    for item in iterable:
        yield start, item
        start += 1


def _zip(*columns: Iterable[object], strict: bool = False) -> Iterator[tuple[object, ...]]:
    iterators = [_chain(column) for column in columns]
    while True:
        row: list[object] = []
        for iterator in iterators:
            for item in iterator:
                row.append(item)
                break
            else:
                if strict and (row or _any(True for _ in _flatten(iterators))):
                    raise ValueError("the lengths differ")  # The graph breaks, and Python's own `zip` says which.
                return
        yield tuple(row)


def _map(function: Callable[..., object], *columns: Iterable[object]) -> Iterator[object]:
    return (function(*row) for row in _zip(*columns))


def _filter(test: Callable[[object], object] | None, items: Iterable[object]) -> Iterator[object]:
    return (item for item in items if (item if test is None else test(item)))


def _islice(items: Iterable[object], *bounds: int | None) -> Iterator[object]:
    start, stop, step = (None, *bounds, None) if len(bounds) == 1 else (*bounds, None)[:3]
    start, step = start or 0, step or 1
    count = None if stop is None else max(start, stop)
    if count == 0:
        return
    for at, item in _enumerate(items):
        if at >= start and (at - start) % step == 0:
            yield item
        if at + 1 == count:
            return


def _accumulate(iterable: Iterable[Any], func: Any = None, *, initial: Any = None) -> Iterator[object]:
    total, combine = None, operator.add if func is None else func
    for at, item in _enumerate(iterable if initial is None else _chain([initial], iterable)):
        total = combine(total, item) if at else item
        yield total


STEP_BY_STEP: dict[object, Callable[..., object]] = {
    any: _any,
    all: _all,
    enumerate: _enumerate,
    zip: _zip,
    map: _map,
    filter: _filter,
    itertools.chain: _chain,
    itertools.chain.from_iterable: _flatten,
    itertools.islice: _islice,
    itertools.accumulate: _accumulate,
}


def step_by_step(function: object) -> Callable[..., object] | None:
    return next((ours for theirs, ours in STEP_BY_STEP.items() if theirs == function), None)
