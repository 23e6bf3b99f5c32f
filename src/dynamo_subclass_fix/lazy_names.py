"""Public names that are imported at their first use, so that each needs only its own dependencies."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Mapping

_EXTRA_PACKAGES = ("expecttest", "hypothesis", "pytest")


def provide_lazily(package: str, homes: Mapping[str, str]) -> None:
    """Give the package each of these names, from the submodule beside it."""
    names = vars(sys.modules[package])

    def __getattr__(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        try:
            names[name] = getattr(importlib.import_module(f"{package}.{homes[name]}"), name)
        except ModuleNotFoundError as error:
            if error.name not in _EXTRA_PACKAGES:
                raise
            message = f"{error.name} is missing; install it with `pip install {error.name}`"
            raise ModuleNotFoundError(message, name=error.name) from None
        return names[name]

    def __dir__() -> list[str]:
        # help() reads each name listed here, so one whose dependency is missing or old is left out. Using it says why.
        for name in homes:
            with contextlib.suppress(ImportError, RuntimeError):
                __getattr__(name)
        return sorted(names)

    names.update(__getattr__=__getattr__, __dir__=__dir__)
