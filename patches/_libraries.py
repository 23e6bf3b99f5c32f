"""For a reproducer of code that only some releases of a library have."""

import sys
import types


def as_code_of(package, function):
    """The function as if that package had defined it. A library's patch acts only in the library's own code."""
    path = f"{package}.{function.__name__}"
    module = sys.modules.setdefault(path, types.ModuleType(path))
    vars(module).update({name: value for name, value in function.__globals__.items() if name not in vars(module)})
    return types.FunctionType(function.__code__, vars(module), closure=function.__closure__)
