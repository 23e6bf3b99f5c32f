"""Python runs this first in each process of a program that `run` or `explain` started.

Other interpreters that the program starts run it too, so it keeps to syntax that any Python reads.
"""

import os
import sys


def _start():  # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    if os.environ.get("_DYNAMO_SUBCLASS_FIX_PREFIX") == sys.prefix:
        _import_package(os.path.dirname(os.path.dirname(here)))
    _run_hidden_sitecustomize()


def _import_package(folder):  # type: (str) -> None
    # The very copy that started the program, even if that was found only through the working directory.
    import importlib.util

    name = "dynamo_subclass_fix"
    spec = importlib.util.spec_from_file_location(name, os.path.join(folder, "__init__.py"))
    if name not in sys.modules and spec is not None and spec.loader is not None:
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    recordings = os.environ.get("_DYNAMO_SUBCLASS_FIX_RECORDINGS")
    if recordings:
        from dynamo_subclass_fix.diagnosis.recording import Recorder

        Recorder(recordings, comparing=os.environ.get("_DYNAMO_SUBCLASS_FIX_COMPARING") == "1").open()


def _run_hidden_sitecustomize():  # type: () -> None
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    _start()
