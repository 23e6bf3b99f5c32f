"""Keeps the patches that are on in step with the switches, the environment and the imported modules."""

from __future__ import annotations

import importlib
import os
import sys
import threading
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

from dynamo_subclass_fix.patching.import_hook import ImportHook
from dynamo_subclass_fix.patching.patch import Patch, PatchStatus, State
from dynamo_subclass_fix.patching.settings import MODE_VARIABLE, SKIP_VARIABLE, Settings, no_such_patches, read_settings

if TYPE_CHECKING:
    from dynamo_subclass_fix.patching.seams import Seams


class PatchWarning(UserWarning):
    """A patch that this program needs is missing, or a setting is misspelt."""


class _Obstacle(NamedTuple):
    state: State
    reason: str
    #: Set where the user should be warned. Obstacles with one cause share one warning.
    cause: str | None = None


class Registry:
    def __init__(self, patches: Sequence[Patch], on_switch: Callable[[], None]) -> None:
        self.patches = {patch.name: patch for patch in patches}
        self.switched_on: frozenset[str] = frozenset()
        self._on_switch = on_switch
        self._settings = Settings()
        self._applied: dict[str, Seams] = {}
        self._refused: dict[str, _Obstacle] = {}
        self._warned: set[str] = set()
        self._hook = ImportHook({m for p in patches for m in (*p.targets, *p.waits_for)}, self._apply_ready)
        self._renew_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()
        self._attempting: set[tuple[int, str]] = set()

    def select(self, names: Collection[str]) -> frozenset[str]:
        """The given names, checked; all names if none is given."""
        if unknown := set(names).difference(self.patches):
            raise ValueError(no_such_patches(unknown, self.patches))
        return frozenset(names or self.patches)

    def switch(self, names: frozenset[str]) -> None:
        """Have exactly these patches on, now or when their targets are imported."""
        with self._lock:
            before = list(self._applied)
            self.switched_on, self._settings = names, read_settings(self.patches)
            self._refused.clear()
            if any(self._switched_off(name) for name in self._applied):
                # Patches may wrap each other's wrappers, so all come off, last first, and the rest go on again.
                while self._applied:
                    self._applied.popitem()[1].revert()
            if names and self._settings.mode != "off":
                self._hook.install()
            else:
                self._hook.uninstall()
        for mistake in self._settings.mistakes:
            self._warn_once(mistake, mistake)
        self._apply_ready()
        if list(self._applied) != before:
            self._on_switch()

    def status(self) -> list[PatchStatus]:
        found = []
        for name, patch in self.patches.items():
            if name in self._applied:
                state, reason = State.APPLIED, f"to {', '.join(patch.targets)}"
            else:
                obstacle = self._switched_off(name) or self._refused.get(name) or self._gate(patch)
                state, reason, _ = obstacle or self._waiting(patch) or _Obstacle(State.WAITING, "being applied")
            found.append(PatchStatus(name, state, reason, patch.cures))
        return found

    def _apply_ready(self) -> None:
        for name, patch in self.patches.items():
            attempt = (threading.get_ident(), name)
            if name in self._applied or name in self._refused or attempt in self._attempting:
                continue
            if self._switched_off(name) or self._waiting(patch):
                continue
            self._attempting.add(attempt)  # Its implementation may import a watched module, which calls back here.
            try:
                if obstacle := self._gate(patch) or self._attempt(patch):
                    self._refused[name] = obstacle
            finally:
                self._attempting.discard(attempt)
        if not self._attempting:
            self._warn_of_refusals()

    def _attempt(self, patch: Patch) -> _Obstacle | None:
        from dynamo_subclass_fix.patching.seams import SeamError, Seams

        seams = Seams()
        try:
            # Imports stay outside the lock: a thread that is importing a target may be waiting for it.
            # Nor do we wait for a target that has run: its thread may be in our hook, waiting for ours.
            for module in set(patch.targets) - self._hook.loaded:
                importlib.import_module(module)
            importlib.import_module(patch.implementation).install(seams)
            with self._lock:
                if patch.name not in self._applied and not self._switched_off(patch.name):
                    seams.commit()
                    self._applied[patch.name] = seams
        except Exception as error:  # noqa: BLE001 - reported by status() and a warning; the user's import must go on
            if type(error).__name__ == "_DeadlockError":
                return None  # Another thread is importing the implementation, and goes on to apply it.
            reason = str(error) if isinstance(error, SeamError) else f"{type(error).__name__}: {error}"
            return _Obstacle(State.FAILED, f"this build is not as expected: {reason}", cause=reason)
        return None

    def _switched_off(self, name: str) -> _Obstacle | None:
        if self._settings.mode == "off":
            return _Obstacle(State.SKIPPED, f"{MODE_VARIABLE}=off")
        if name in self._settings.skipped:
            return _Obstacle(State.SKIPPED, f"named in {SKIP_VARIABLE}")
        if name not in self.switched_on:
            return _Obstacle(State.SKIPPED, "switched off by revert() or disabled()")
        for required in self.patches[name].requires:
            if self._switched_off(required) or required in self._refused:
                return _Obstacle(State.SKIPPED, f"needs {required}, which is not applied")
        return None

    def _waiting(self, patch: Patch) -> _Obstacle | None:
        missing = [module for module in patch.targets if sys.modules.get(module) is None]
        missing += self._hook.loading.intersection((*patch.targets, *patch.waits_for))
        if missing:
            return _Obstacle(State.WAITING, f"until {' and '.join(missing)} is imported")
        if pending := [name for name in patch.requires if name not in self._applied]:
            return _Obstacle(State.WAITING, f"until {' and '.join(pending)} is applied")
        return None

    def _gate(self, patch: Patch) -> _Obstacle | None:
        from dynamo_subclass_fix.patching.versions import gate  # `packaging` is too slow for import time

        refusal = gate(patch, force=self._settings.mode == "force")
        if refusal is None:
            return None
        return _Obstacle(refusal.state, refusal.reason, refusal.package if refusal.state is State.SKIPPED else None)

    def _warn_of_refusals(self) -> None:
        fresh = {name: o for name, o in list(self._refused.items()) if o.cause and o.cause not in self._warned}
        names_by_reason: dict[str, list[str]] = {}
        for name, obstacle in fresh.items():
            names_by_reason.setdefault(obstacle.reason, []).append(name)
        if fresh:
            missing = "; ".join(f"{', '.join(names)} ({reason})" for reason, names in names_by_reason.items())
            message = f"running without {missing}. `python -m dynamo_subclass_fix status` lists every patch."
            self._warn_once(message, *(str(obstacle.cause) for obstacle in fresh.values()))

    def _warn_once(self, message: str, *causes: str) -> None:
        if self._warned.issuperset(causes):
            return
        self._warned.update(causes)
        warning = PatchWarning(f"dynamo_subclass_fix: {message}")
        try:
            warnings.warn(warning, stacklevel=2)
        except PatchWarning:
            # Under `-W error`, raising would abort the user's `import torch` halfway.
            warnings.showwarning(warning, PatchWarning, __file__, 0, line="")
