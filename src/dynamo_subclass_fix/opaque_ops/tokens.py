"""Names for objects that cannot be written into a graph. They hold no address, so disk caches stay valid."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

_objects: dict[str, Any] = {}
_tokens_by_kind: defaultdict[str, list[str]] = defaultdict(list)
_lock = threading.RLock()


def token_for(value: Any, is_equivalent: Callable[[Any], bool] = lambda other: False) -> str:
    kind = value.__qualname__ if isinstance(value, type) else type(value).__qualname__
    with _lock:
        tokens = _tokens_by_kind[kind]
        for token in tokens:
            if _objects[token] is value or is_equivalent(_objects[token]):
                return token
        tokens.append(f"{kind}#{len(tokens)}")
        _objects[tokens[-1]] = value
        return tokens[-1]


def object_of(token: str) -> Any:
    return _objects[token]
