"""Changes to other people's code: checked first, made all together, and undone exactly."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

from dynamo_subclass_fix.patching import usage
from dynamo_subclass_fix.patching.stacks import ABSENT, Action, Layer, Site, Wrapping, add_layer


class SeamError(Exception):
    """The code to be patched is not as the patch expects."""


class Seams:
    """The changes of one patch. Declaring them changes nothing; `commit` makes them all or none."""

    def __init__(self, patch: str = "", rank: float = math.inf) -> None:
        """`rank` orders the wrappers of different patches. Those that belong to no patch are outermost."""
        self._patch, self._rank = patch, rank
        self._planned: list[Callable[[], Action]] = []
        self._undo: list[Action] = []

    def require(self, owner: object, name: str, expects: Sequence[str] = ()) -> Any:
        """Return `owner.name`, having checked that it exists and that its parameters start with `expects`."""
        found: Any = getattr(owner, name, ABSENT)
        where = f"{getattr(owner, '__name__', owner)}.{name}"
        if found is ABSENT:
            raise SeamError(f"{where} does not exist")
        if expects:
            parameters = list(inspect.signature(found).parameters.values())[: len(expects)]
            # Another library's wrapper may hide the signature behind *args.
            named = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
            is_open = len(named) < len(parameters)
            if named != list(expects) and not (is_open and named == list(expects[: len(named)])):
                raise SeamError(f"{where} takes ({', '.join(named)}), not ({', '.join(expects)})")
        return found

    def wrap(self, owner: object, name: str, wrapper: Wrapping, expects: Sequence[str] = ()) -> None:
        """Make `owner.name(*args)` call `wrapper(original, *args)`. Static and class methods stay such."""
        self.require(owner, name, expects)
        self.wrap_site(Site(owner, name), wrapper)

    def wrap_site(self, site: Site, wrapper: Wrapping) -> None:
        layer = Layer((self._rank, len(self._planned)), wrapper, self._patch)
        self._planned.append(lambda: add_layer(site, layer))

    def count_use(self) -> None:
        """For work that no wrapper shows in its arguments or its result. All other uses are counted unasked."""
        usage.uses[self._patch] += 1

    def replace(self, owner: object, name: str, value: object) -> None:
        """Set an attribute that must exist."""
        self.require(owner, name)
        self.add(owner, name, value)

    def add(self, owner: object, name: str, value: object) -> None:
        """Set an attribute that need not exist."""
        self._planned.append(lambda: Site(owner, name).put(value))

    def set_item(self, mapping: MutableMapping[Any, Any], key: object, value: object) -> None:
        def change() -> Action:
            before = mapping.get(key, ABSENT)
            mapping[key] = value
            return lambda: mapping.pop(key, None) if before is ABSENT else mapping.update({key: before})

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
