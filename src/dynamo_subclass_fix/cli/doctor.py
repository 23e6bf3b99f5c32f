"""`doctor`: all that a bug report needs, and whether the patches work here."""

from __future__ import annotations

import argparse
import os
import platform
import traceback
from collections.abc import Callable

from dynamo_subclass_fix import __version__
from dynamo_subclass_fix.cli.status import import_all, settled_statuses, table
from dynamo_subclass_fix.deferred_output.switch import VARIABLE as DEFER_VARIABLE
from dynamo_subclass_fix.patching.settings import MODE_VARIABLE, SKIP_VARIABLE
from dynamo_subclass_fix.patching.versions import installed_version
from dynamo_subclass_fix.switches import registry

_LIBRARIES = ("bitsandbytes", "transformers", "peft", "accelerate", "kernels", "trl", "torchao", "tqdm")
_PACKAGES = ("torch", "triton", "numpy", *_LIBRARIES)
# Named one by one: this output is pasted in public, and other variables may hold secrets.
_TORCH_VARIABLES = ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE", "TORCHDYNAMO_SUPPRESS_ERRORS")
_VARIABLES = (MODE_VARIABLE, SKIP_VARIABLE, DEFER_VARIABLE, *_TORCH_VARIABLES)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    backends = ("aot_eager", "inductor")
    parser.add_argument("--backend", choices=backends, default=backends[0], help="for the check (default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    statuses = settled_statuses(registry)
    torch_problem = import_all(["torch"])
    facts = {
        "dynamo-subclass-fix": __version__,
        "python": f"{platform.python_version()} on {platform.platform()}",
        **{package: installed_version(package) or "not installed" for package in _PACKAGES},
        "accelerator": torch_problem or _accelerator(),
        **{name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }
    width = max(map(len, facts))
    lines = [f"{name:{width}}  {value}" for name, value in facts.items()]
    print(*lines, "", *table(statuses), "", sep="\n", flush=True)

    claim = f"a Parameter subclass compiles with no break to eager's results ({args.backend})"
    if not _holds(claim, lambda: _check_a_subclass(args.backend)):
        return 1
    from dynamo_subclass_fix.diagnosis.stack_check import check_the_stack_trains, installed_libraries

    libraries = installed_libraries()
    claim = f"a tiny model trains with {', '.join(libraries)} in one graph, to eager's results ({args.backend})"
    return 0 if not libraries or _holds(claim, lambda: check_the_stack_trains(libraries, args.backend)) else 1


def _check_a_subclass(backend: str) -> None:
    from dynamo_subclass_fix.diagnosis.self_check import check_a_subclass_compiles  # Torch may be missing.

    check_a_subclass_compiles(backend)


def _holds(claim: str, check: Callable[[], None]) -> bool:
    try:
        check()
    except Exception as error:  # noqa: BLE001 - whatever goes wrong is the finding
        print(f"FAILED: {claim}")
        message = "".join(traceback.format_exception_only(type(error), error))
        print(message.partition("You can suppress this exception")[0].strip())
        return False
    print(f"ok: {claim}", flush=True)
    return True


def _accelerator() -> str:
    import torch

    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else torch.version.hip and f"ROCm {torch.version.hip}"
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return f"{device}, torch built for {build or 'CPU'}"
