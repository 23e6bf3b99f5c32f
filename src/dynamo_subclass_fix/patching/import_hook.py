"""Call back when one of some modules has been imported."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Collection
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportHook:
    """A `sys.meta_path` finder that finds nothing itself."""

    def __init__(self, modules: Collection[str], on_import: Callable[[], None]) -> None:
        self._modules = frozenset(modules)
        self._on_import = on_import
        self._searching: set[tuple[int, str]] = set()
        self.loading: set[str] = set()
        self.loaded: set[str] = set()

    def install(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def uninstall(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        search = (threading.get_ident(), name)
        if name not in self._modules or search in self._searching:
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
        self._on_import()


class _NotifyingLoader:
    def __init__(self, loader: Any, name: str, hook: ImportHook) -> None:
        self._loader, self._name, self._hook = loader, name, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__ is not None and module.__spec__.loader is self:
            module.__spec__.loader = module.__loader__ = self._loader
        self._hook.execute(self._loader, self._name, module)
