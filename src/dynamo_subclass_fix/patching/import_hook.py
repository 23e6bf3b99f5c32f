"""Call back when one of some modules has been imported."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Collection, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_OWN_PREFIX = f"{__name__.partition('.')[0]}."


class _ThreadState(threading.local):
    is_in_own_module = False
    owes_a_call = False


class ImportHook:
    """A `sys.meta_path` finder that finds nothing itself.

    A module of ours may be the one that imports a watched module. The call then waits until ours has run, since
    the callback may need what ours has yet to define.
    """

    def __init__(self, modules: Collection[str], on_import: Callable[[], None]) -> None:
        self._modules = frozenset(modules)
        self._on_import = on_import
        self._searching: set[tuple[int, str]] = set()
        self._thread = _ThreadState()
        self.loading: set[str] = set()
        self.loaded: set[str] = set()

    def install(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def uninstall(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        search = (threading.get_ident(), name)
        if not (name in self._modules or name.startswith(_OWN_PREFIX)) or search in self._searching:
            return None
        self._searching.add(search)  # Another hook like this one may ask every finder again.
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._searching.discard(search)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _NotifyingLoader(spec.loader, name, self)  # type: ignore[assignment]
        return spec

    def execute(self, loader: Any, name: str, module: ModuleType) -> None:
        thread = self._thread
        was_in_own_module = thread.is_in_own_module
        thread.is_in_own_module |= name.startswith(_OWN_PREFIX)
        try:
            self._load(loader, name, module)
            thread.owes_a_call |= name in self._modules
        finally:
            thread.is_in_own_module = was_in_own_module
            if thread.owes_a_call and not was_in_own_module:
                thread.owes_a_call = False
                self._on_import()

    def _load(self, loader: Any, name: str, module: ModuleType) -> None:
        self.loading.add(name)
        try:
            loader.exec_module(module)
            self.loaded.add(name)
        finally:
            self.loading.discard(name)
        # Python binds a module in its parent only after this returns, and patches may reach it that way.
        parent, _, child = name.rpartition(".")
        if parent in sys.modules and name in sys.modules:
            setattr(sys.modules[parent], child, sys.modules[name])


class _NotifyingLoader:
    def __init__(self, loader: Any, name: str, hook: ImportHook) -> None:
        self._loader, self._name, self._hook = loader, name, hook

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__ is not None and module.__spec__.loader is self:
            module.__spec__.loader = module.__loader__ = self._loader
        self._hook.execute(self._loader, self._name, module)
