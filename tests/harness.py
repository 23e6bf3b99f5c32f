"""Run a program eagerly and compiled, and compare everything that can be observed."""

import contextlib
import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._dynamo.backends.registry import lookup_backend

from dynamo_subclass_fix.torch_api.release import RELEASE

ROOT = Path(__file__).resolve().parent.parent


def needs_torch(major, minor, why):
    return pytest.mark.skipif((major, minor) > RELEASE, reason=f"before torch {major}.{minor}: {why}")


def slow_except_on(major, minor):
    """For a slow test that guards against a silent fault: CI runs it on this one release."""
    return (lambda test: test) if (major, minor) == RELEASE else pytest.mark.slow


def renew_aot_eager():
    """Up to torch 2.5 it wraps its backward compiler again at each use, and overflows the stack after some 500."""
    getattr(lookup_backend("aot_eager"), "kwargs", {}).pop("bw_compiler", None)


class Compiler:
    """`torch.compile` that keeps the graphs which reach the backend."""

    def __init__(self, backend="aot_eager", fullgraph=True):
        self.backend, self.fullgraph, self.graphs = backend, fullgraph, []

    def __call__(self, program, **settings):
        def record(graph, inputs):
            self.graphs.append(graph)
            renew_aot_eager()
            return lookup_backend(self.backend)(graph, inputs)

        return torch.compile(program, backend=record, fullgraph=self.fullgraph, **settings)


def describe(value, seen=None):
    """A comparable picture of a value: types, contents, attributes, and which objects are the same object."""
    seen = {} if seen is None else seen
    if isinstance(value, torch.Tensor):
        if id(value) in seen:
            return f"the same object as tensor {seen[id(value)][0]}"
        seen[id(value)] = (len(seen), value)
        state = object.__getattribute__(value, "__dict__")
        attributes = {name: item for name, item in state.items() if not name.startswith("_dynamo_")}
        for cls in type(value).__mro__:
            for name in vars(cls).get("__slots__", ()):
                with contextlib.suppress(AttributeError):  # an empty slot
                    attributes[f"slot {name}"] = vars(cls)[name].__get__(value)
        picture = {"type": type(value).__name__, "attributes": describe(attributes, seen)}
        with torch._C.DisableTorchFunction():
            picture["requires_grad"] = torch.Tensor.requires_grad.__get__(value)
            if type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
                picture["values"] = torch.Tensor.detach(value).clone()
        return picture
    if isinstance(value, dict):
        return {key: describe(item, seen) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [type(value).__name__, *(describe(item, seen) for item in value)]
    if isinstance(value, type):
        return f"class {value.__name__}"
    if (type(value).__eq__ is object.__eq__ or dataclasses.is_dataclass(value)) and hasattr(value, "__dict__"):
        return {"type": type(value).__name__, "attributes": describe(vars(value), seen)}
    return value


def assert_same(got, want):
    assert_same_picture(describe(got), describe(want))


def assert_same_picture(got, want, where="result"):
    assert type(got) is type(want), f"{where}: {got!r}, eager {want!r}"
    if isinstance(want, torch.Tensor):
        tolerance = 2e-2 if want.dtype in (torch.bfloat16, torch.float16) else 1e-4
        torch.testing.assert_close(
            got, want, rtol=tolerance, atol=tolerance, equal_nan=True, msg=lambda text: f"{where}: {text}"
        )
    elif isinstance(want, dict):
        assert got.keys() == want.keys(), f"{where}: {list(got)}, eager {list(want)}"
        for key in want:
            assert_same_picture(got[key], want[key], f"{where}[{key!r}]")
    elif isinstance(want, list):
        assert len(got) == len(want), f"{where}: {got!r}, eager {want!r}"
        for index, pair in enumerate(zip(got, want)):
            assert_same_picture(*pair, f"{where}[{index - 1}]")
    elif isinstance(want, float):
        assert got == pytest.approx(want, rel=1e-4, abs=1e-4, nan_ok=True), f"{where}: {got!r}, eager {want!r}"
    else:
        assert got == want, f"{where}: {got!r}, eager {want!r}"


def run_python(*arguments, cwd=None, timeout=600, **environment):
    """Run a fresh interpreter, with these environment variables added."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **environment},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )


def run_on_ranks(ranks, *arguments, **options):
    """Run a script under torchrun, on the loopback interface."""
    if sys.platform != "linux":
        pytest.skip("it names Linux's loopback interface")
    launch = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launch += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return run_python(*launch, *arguments, GLOO_SOCKET_IFNAME="lo", **options)


def path_with_side_install(variable, version):
    """A PYTHONPATH that finds this release of a package first, in the folder that the environment variable names."""
    if variable not in os.environ:
        pytest.skip(f"{variable} is not set")
    folders = [Path(os.environ[variable], version).resolve(), ROOT / "tests", os.environ.get("PYTHONPATH", "")]
    return os.pathsep.join(filter(None, map(str, folders)))


def packages_of(patch):
    """What must be installed for the patch to go on and its reproducer to run."""
    return {*patch.supported, *(target.partition(".")[0] for target in patch.targets)}
