"""Keeps the patches that are on in step with the switches, the environment and the imported modules."""

from __future__ import annotations

import importlib
import os
import sys
import threading
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

from dynamo_subclass_fix.patching.import_hook import ImportHook
from dynamo_subclass_fix.patching.patch import Audience, Obstacle, Patch, PatchStatus, State
from dynamo_subclass_fix.patching.settings import MODE_VARIABLE, SKIP_VARIABLE, Settings, no_such_patches, read_settings

if TYPE_CHECKING:
    from dynamo_subclass_fix.patching.seams import Seams

_SEE_STATUS = "`python -m dynamo_subclass_fix status` lists every patch."


class PatchWarning(UserWarning):
    """A patch that this program needs is missing, or a setting is misspelt."""


class Registry:
    def __init__(self, patches: Sequence[Patch], on_switch: Callable[[], None]) -> None:
        self.patches = {patch.name: patch for patch in patches}
        self.switched_on: frozenset[str] = frozenset()
        self._on_switch = on_switch
        self._settings = Settings()
        self._applied: dict[str, Seams] = {}
        self._obstacles: dict[str, Obstacle] = {}
        self._warned: set[str] = set()
        self._audience_watch: Seams | None = None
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
            before = set(self._applied)
            self.switched_on, self._settings = names, read_settings(self.patches)
            self._obstacles.clear()
            if self._audience_watch is not None:
                self._audience_watch.revert()
                self._audience_watch = None
            self._revert_switched_off()
            if names and self._settings.mode != "off":
                self._hook.install()
            else:
                self._hook.uninstall()
        for mistake in self._settings.mistakes:
            self._warn_once(mistake, mistake)
        self._apply_ready()
        if set(self._applied) != before:
            self._on_switch()

    def status(self) -> list[PatchStatus]:
        found = []
        for name, patch in self.patches.items():
            if name in self._applied:
                state, reason = State.APPLIED, f"to {', '.join(patch.targets)}"
            else:
                obstacle = self._switched_off(name) or self._obstacles.get(name) or self._gate(patch)
                state, reason, _ = obstacle or self._waiting(patch) or Obstacle(State.WAITING, "being applied")
            found.append(PatchStatus(name, state, reason, patch.cures, patch.requires))
        return found

    def _revert_switched_off(self) -> None:
        with self._lock:
            for name in reversed(list(self._applied)):
                if self._switched_off(name):
                    self._applied.pop(name).revert()

    def _apply_ready(self) -> None:
        for name, patch in self.patches.items():
            attempt = (threading.get_ident(), name)
            if name in self._applied or name in self._obstacles or attempt in self._attempting:
                continue
            if self._switched_off(name) or self._waiting(patch):
                continue
            self._attempting.add(attempt)  # Its module may import a watched module, which calls back here.
            try:
                if obstacle := self._gate(patch) or self._attempt(patch):
                    self._obstacles[name] = obstacle
                    self._revert_switched_off()  # A patch that requires this one may have gone on first.
            finally:
                self._attempting.discard(attempt)
        if not self._attempting:
            self._warn_of_obstacles()

    def _attempt(self, patch: Patch) -> Obstacle | None:
        from dynamo_subclass_fix.patching.seams import SeamError, Seams

        seams = Seams(patch.name, rank=list(self.patches).index(patch.name))
        try:
            # Imports stay outside the lock: a thread that is importing a target may be waiting for it.
            # Nor do we wait for a target that has run: its thread may be in our hook, waiting for ours.
            for module in set(patch.targets) - self._hook.loaded:
                importlib.import_module(module)
            importlib.import_module(patch.module).install(seams)
            with self._lock:
                if patch.name not in self._applied and not self._switched_off(patch.name):
                    seams.commit()
                    self._applied[patch.name] = seams
        except Exception as error:  # noqa: BLE001 - reported by status() and a warning; the user's import must go on
            if type(error).__name__ == "_DeadlockError":
                return None  # Another thread is importing the patch's module, and goes on to apply it.
            reason = str(error) if isinstance(error, SeamError) else f"{type(error).__name__}: {error}"
            return Obstacle(State.FAILED, f"this build is not as expected: {reason}", topic=reason)
        return None

    def _switched_off(self, name: str) -> Obstacle | None:
        if self._settings.mode == "off":
            return Obstacle(State.SKIPPED, f"{MODE_VARIABLE}=off")
        if name in self._settings.skipped:
            return Obstacle(State.SKIPPED, f"named in {SKIP_VARIABLE}")
        if name not in self.switched_on:
            return Obstacle(State.SKIPPED, "switched off by revert() or disabled()")
        for required in self.patches[name].requires:
            if self._switched_off(required) or required in self._obstacles:
                return Obstacle(State.SKIPPED, f"requires {required}, which is off")
        return None

    def _waiting(self, patch: Patch) -> Obstacle | None:
        """A required patch need not be on yet: it goes on with its targets, and so before any of their code runs."""
        missing = [module for module in patch.targets if sys.modules.get(module) is None]
        involved = (patch, *(self.patches[name] for name in patch.requires))
        missing += self._hook.loading.intersection(m for each in involved for m in (*each.targets, *each.waits_for))
        return Obstacle(State.WAITING, f"until {' and '.join(missing)} is imported") if missing else None

    def _gate(self, patch: Patch) -> Obstacle | None:
        from dynamo_subclass_fix.patching.versions import gate  # `packaging` is too slow for import time

        return gate(patch, force=self._settings.mode == "force")

    def _warn_of_obstacles(self) -> None:
        held_back = self._held_back()
        obstacles = {name: o for name, o in list(self._obstacles.items()) if name not in held_back}
        fresh = {name: o for name, o in obstacles.items() if o.topic and o.topic not in self._warned}
        names_by_reason: dict[str, list[str]] = {}
        for name, obstacle in fresh.items():
            names_by_reason.setdefault(obstacle.reason, []).append(name)
        if fresh:
            missing = "; ".join(f"{', '.join(names)} ({reason})" for reason, names in names_by_reason.items())
            self._warn_once(f"running without {missing}. {_SEE_STATUS}", *(str(o.topic) for o in fresh.values()))
        if held_back:
            from dynamo_subclass_fix.patching.audiences import watch_for

            with self._lock:
                self._audience_watch = self._audience_watch or watch_for(lambda: self._held_back().values(), self._tell)

    def _held_back(self) -> dict[str, Audience]:
        """The patches that their library keeps off. Those are named only to a program that turns out to need them."""
        off = [name for name, o in list(self._obstacles.items()) if o.topic and o.topic != "torch"]
        return {name: audience for name in off if (audience := self.patches[name].audience)}

    def _tell(self, met: set[Audience]) -> None:
        fresh = {name: a for name, a in self._held_back().items() if a in met and name not in self._warned}
        lines = [f"- {name} ({self._obstacles[name].reason}): expect {a.meets}." for name, a in fresh.items()]
        self._warn_once("\n".join(["this program is compiled without", *lines, _SEE_STATUS]), *fresh)

    def _warn_once(self, message: str, *topics: str) -> None:
        if self._warned.issuperset(topics):
            return
        self._warned.update(topics)
        warning = PatchWarning(f"dynamo_subclass_fix: {message}")
        try:
            warnings.warn(warning, stacklevel=2)
        except PatchWarning:
            # Under `-W error`, raising would abort the user's `import torch` halfway.
            warnings.showwarning(warning, PatchWarning, __file__, 0, line="")
