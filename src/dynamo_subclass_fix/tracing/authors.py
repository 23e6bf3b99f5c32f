"""Tells the program's code from that of torch and Python, and finds the functions within Python's own holders."""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
import types

_OURS = __name__.partition(".")[0]
#: Torch and what it runs on. Their state is Dynamo's to guard.
_LIBRARIES = {_OURS, "torch", "torchgen", "functorch", "sympy", "mpmath", "networkx", "numpy", "optree"}
_LIBRARIES |= {"typing_extensions", "_frozen_importlib", "_frozen_importlib_external", *sys.builtin_module_names}
_STANDARD_LIBRARY = os.path.join(sysconfig.get_paths()["stdlib"], "")
MEMOISED = type(functools.cache(abs))
#: For what only holds a function or an object, the attributes that lead to it.
HOLDERS: dict[type, tuple[str, ...]] = {
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
    MEMOISED: ("__wrapped__",),
}


@functools.cache
def is_standard(module: object) -> bool:
    path = str(getattr(sys.modules.get(module), "__file__", ""))  # type: ignore[call-overload]
    return module != "__main__" and path.startswith(_STANDARD_LIBRARY) and "-packages" not in path


@functools.cache
def is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES or is_standard(module)
