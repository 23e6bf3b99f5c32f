"""Changes to other people's code: checked first, made all together, and undone exactly."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

_ABSENT = object()
Action = Callable[[], object]


class SeamError(Exception):
    """The code to be patched is not as the patch expects."""


class Seams:
    """The changes of one patch. Declaring them changes nothing; `commit` makes them all or none."""

    def __init__(self) -> None:
        self._planned: list[Callable[[], Action]] = []
        self._undo: list[Action] = []

    def require(self, owner: Any, name: str, expects: Sequence[str] = ()) -> Any:
        """Return `owner.name`, having checked that it exists and that its parameters start with `expects`."""
        found: Any = getattr(owner, name, _ABSENT)
        where = f"{getattr(owner, '__name__', owner)}.{name}"
        if found is _ABSENT:
            raise SeamError(f"{where} does not exist")
        if expects:
            parameters = list(inspect.signature(found).parameters.values())[: len(expects)]
            # Another library's wrapper may hide the signature behind *args.
            named = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
            is_open = len(named) < len(parameters)
            if named != list(expects) and not (is_open and named == list(expects[: len(named)])):
                raise SeamError(f"{where} takes ({', '.join(named)}), not ({', '.join(expects)})")
        return found

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any], expects: Sequence[str] = ()) -> None:
        """Make `owner.name(*args)` call `wrapper(original, *args)`. Static and class methods stay such."""
        self.require(owner, name, expects)

        def change() -> Action:
            raw = inspect.getattr_static(owner, name)
            kind = type(raw) if isinstance(raw, (staticmethod, classmethod)) else None
            original = raw.__func__ if kind else raw
            active = True

            def patched(*args: Any, **kwargs: Any) -> Any:
                return wrapper(original, *args, **kwargs) if active else original(*args, **kwargs)

            # Dynamo keeps its cache, and counts recompilations, per code object.
            patched.__code__ = patched.__code__.replace(co_name=f"patched_{name}")
            functools.update_wrapper(patched, original)
            restore = _set_attribute(owner, name, kind(patched) if kind else patched)

            def undo() -> None:
                # Whoever wrapped or imported `patched` meanwhile keeps calling it, so it must step aside.
                nonlocal active
                active = False
                restore()

            return undo

        self._planned.append(change)

    def replace(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute that must exist."""
        self.require(owner, name)
        self.add(owner, name, value)

    def add(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute that need not exist."""
        self._planned.append(lambda: _set_attribute(owner, name, value))

    def set_item(self, mapping: MutableMapping[Any, Any], key: Any, value: Any) -> None:
        def change() -> Action:
            before = mapping.get(key, _ABSENT)
            mapping[key] = value
            return lambda: mapping.pop(key, None) if before is _ABSENT else mapping.update({key: before})

        self._planned.append(change)

    def change(self, do: Action, undo: Action) -> None:
        """Any other change."""

        def change() -> Action:
            do()
            return undo

        self._planned.append(change)

    def commit(self) -> None:
        try:
            for change in self._planned:
                self._undo.append(change())
        except BaseException:
            self.revert()
            raise

    def revert(self) -> None:
        while self._undo:
            self._undo.pop()()


def _set_attribute(owner: Any, name: str, value: Any) -> Action:
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)

    def restore() -> None:
        if vars(owner).get(name, _ABSENT) is not value:
            return  # Another library patched over us; restoring would drop its patch.
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)

    return restore
