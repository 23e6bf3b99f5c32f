"""The compiled versions of a function that Dynamo keeps, each with the guards that say when it may run."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any

from torch._dynamo import eval_frame, guards

from dynamo_subclass_fix.torch_api.release import RELEASE

_GUARDS = "check_fn" if RELEASE < (2, 6) else "guard_manager"


def guards_of(holder: object) -> Any:
    """Those of a cache entry, of a `CheckFunctionManager` or of what `_compile` returns. None if it has none."""
    return getattr(getattr(holder, "guarded_code", holder), _GUARDS, None)


def guards_of_versions(code: CodeType) -> list[Any]:
    return [guards_of(entry) for entry in eval_frame._debug_get_cache_entry_list(code)]


def backend_in(wrapped: object) -> object:
    """The object by which Dynamo tells whether a version was compiled for this backend."""
    for name in ("_torchdynamo_orig_backend", "_torchdynamo_orig_callable"):
        if (inner := getattr(wrapped, name, None)) is not None:
            return backend_in(inner)
    return wrapped


def with_other_guard(compiled: Any, check: Callable[[Mapping[str, object]], bool], text: str) -> Any:
    """A result of `_compile` with the same code, which runs whenever `check(locals)` is true."""
    manager = copy.copy(guards_of(compiled))
    manager.root = manager.diff_guard_root = guards.RootGuardManager()
    manager.root.add_lambda_guard(check, [text], *([] if RELEASE < (2, 11) else [None]))
    if not hasattr(compiled, "guarded_code"):
        return dataclasses.replace(compiled, **{_GUARDS: manager})
    return dataclasses.replace(compiled, guarded_code=dataclasses.replace(compiled.guarded_code, **{_GUARDS: manager}))
