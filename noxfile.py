"""The project's tasks. `python tasks.py TASK` installs nox and runs one."""

import argparse
import contextlib
import os
import shutil
import sys
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"  # An environment takes 5.5 GB, so each is made and removed here.
nox.options.sessions = ["lint", "test"]
ROOT = Path(__file__).resolve().parent
WORK = ROOT / ".nox"

PINNED_STACK = ["bitsandbytes==0.46.1", "transformers==4.49.0", "peft==0.14.0", "accelerate==1.4.0"]
NEWEST_STACK = ["bitsandbytes==0.50.2", "transformers==5.27.1", "peft==0.22.0", "accelerate==1.16.0"]
OLD_TOOLS = ["numpy<2", "setuptools<70"]
FOR_DIFFUSERS = ["gguf==0.17.1", "pillow", "requests"]
OTHERS_ON_2_6 = ["torchvision==0.21.0", "monai==1.5.0", "torchao==0.9.0", "diffusers==0.33.1", *FOR_DIFFUSERS]
OTHERS_ON_2_16 = ["torchvision==0.29.2", "monai==1.6.2", "torchao==0.18.0", "diffusers==0.43.0", *FOR_DIFFUSERS]

#: Each release: its exact version, its newest Python, and the libraries that it is tested with.
RELEASES = {
    "2.0": ("2.0.1", "3.10", OLD_TOOLS),
    "2.1": ("2.1.2", "3.11", OLD_TOOLS),
    "2.2": ("2.2.2", "3.11", OLD_TOOLS),
    "2.3": ("2.3.1", "3.11", OLD_TOOLS),
    "2.4": ("2.4.1", "3.12", [*PINNED_STACK, "numpy<2"]),
    "2.5": ("2.5.1", "3.12", [*PINNED_STACK, "numpy<2"]),
    "2.6": ("2.6.0", "3.13", PINNED_STACK + OTHERS_ON_2_6),
    "2.7": ("2.7.1", "3.13", PINNED_STACK),
    "2.8": ("2.8.0", "3.13", PINNED_STACK),
    "2.9": ("2.9.1", "3.13", NEWEST_STACK),
    "2.10": ("2.10.0", "3.13", NEWEST_STACK),
    "2.11": ("2.11.0", "3.13", NEWEST_STACK),
    "2.12": ("2.12.1", "3.13", NEWEST_STACK),
    "2.13": ("2.13.0", "3.13", NEWEST_STACK),
    "2.14": ("2.14.1", "3.13", NEWEST_STACK),
    "2.15": ("2.15.0", "3.13", NEWEST_STACK),
    "2.16": ("2.16.0", "3.13", NEWEST_STACK + OTHERS_ON_2_16),
}
TRACED_RELEASES = list(RELEASES)[4:]
CI_RELEASES = ["2.4", "2.6", "2.16"]
LEGACY_BITSANDBYTES = ["0.43.3", "0.44.1", "0.45.5"]
TEST_TOOLS = ["pytest-xdist", "numpy", "setuptools", "tqdm", "hatchling"]
LINTERS = ["ruff==0.17.8", "mypy==2.5.0", "packaging"]


def uv(session, *arguments, **environment):
    # With the system's certificates, uv also works behind a proxy that has its own authority.
    session.run(
        "uv",
        "--quiet",
        *map(str, arguments),
        env={"UV_NATIVE_TLS": "1", "UV_HTTP_TIMEOUT": "300", **environment},
        external=True,
    )


def python_for(release):
    """This interpreter if the release runs on it; else 3.11 or 3.10, which uv finds or fetches."""
    newest = RELEASES[release][1]
    oldest = (3, 9) if release in list(RELEASES)[:9] else (3, 11)
    return (
        sys.executable if oldest <= sys.version_info[:2] <= tuple(map(int, newest.split("."))) else min(newest, "3.11")
    )


def make_environment(session, folder, python, packages, **environment):
    interpreter = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not interpreter.exists():
        uv(session, "venv", "--python", python, folder, **environment)
    session.log(f"Installing into {folder}. A torch release that is not cached is a download of about 3 GB.")
    uv(session, "pip", "install", "--python", interpreter, *packages, **environment)
    return str(interpreter)


@contextlib.contextmanager
def test_environment(session, release, python=None, keep_downloads=True):
    """The interpreter of a new environment for the release, and the variables that its tests need."""
    version, _, libraries = RELEASES[release]
    folder = WORK / f"torch-{release}"
    cache = {} if keep_downloads or "UV_CACHE_DIR" in os.environ else {"UV_CACHE_DIR": str(folder / "downloads")}
    shutil.rmtree(folder, ignore_errors=True)
    try:
        packages = [f"torch=={version}", *libraries, *TEST_TOOLS, "--editable", f"{ROOT}[testing]"]
        interpreter = make_environment(session, folder / "env", python or python_for(release), packages, **cache)
        variables = {
            "OMP_NUM_THREADS": "1",
            "PYTHONDONTWRITEBYTECODE": "",  # Many tests start Python, which would compile all of torch each time.
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        }
        if release == "2.6":
            variables["LEGACY_BITSANDBYTES"] = str(folder / "legacy")
            for legacy in LEGACY_BITSANDBYTES:
                target = ["--target", folder / "legacy" / legacy, f"bitsandbytes=={legacy}"]
                uv(session, "pip", "install", "--python", interpreter, "--no-deps", *target, **cache)
        yield interpreter, variables
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def pytest(session, interpreter, variables, *arguments, **options):
    workers = ["--numprocesses", str(min(os.cpu_count() or 1, 4)), "--dist", "worksteal"]
    session.run(interpreter, "-m", "pytest", "--quiet", *workers, *arguments, env=variables, external=True, **options)


def run_on_pinned_stack(session, script):
    everything = [f"torch=={RELEASES['2.6'][0]}", *PINNED_STACK, "setuptools", "--editable", ROOT]
    interpreter = make_environment(session, WORK / "example", python_for("2.6"), everything)
    session.chdir(session.invoked_from)  # so that relative paths mean what the user meant
    session.run(interpreter, str(ROOT / script), *session.posargs, external=True)


@nox.session
def example(session):
    """Fine-tune a small model in 4 bits on torch 2.6, without and with the patches."""
    run_on_pinned_stack(session, "examples/qlora.py")


@nox.session
def benchmark(session):
    """Measure speed and memory on torch 2.6."""
    run_on_pinned_stack(session, "tools/benchmark")


@nox.session
def lint(session):
    """ruff on all code, and mypy on the source."""
    interpreter = make_environment(session, WORK / "lint", sys.executable, LINTERS)
    for command in (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"]):
        session.run(interpreter, "-m", *command, external=True)


@nox.session
@nox.parametrize("release", CI_RELEASES, ids=CI_RELEASES)
def test(session, release):
    """The tests, on the oldest, the main and the newest release. Further arguments go to pytest."""
    with test_environment(session, release) as (interpreter, variables):
        pytest(session, interpreter, variables, *session.posargs)


@nox.session
def matrix(session):
    """The tests on any or all releases, removing each environment and its downloads."""
    parser = argparse.ArgumentParser(prog="python tasks.py matrix", epilog="Further arguments go to pytest.")
    parser.add_argument(
        "--torch", default=",".join(TRACED_RELEASES), help="releases, such as 2.5,2.9 (default: 2.4 and on)"
    )
    parser.add_argument("--python", help="a version, such as 3.9, or a path")
    parser.add_argument("--table", action="store_true", help="also run stock torch, and update docs/support.md")
    options, arguments = parser.parse_known_args(session.posargs)
    releases = options.torch.split(",")
    if unknown := set(releases) - set(RELEASES):
        parser.error(f"no release {', '.join(sorted(unknown))}; choose from {', '.join(RELEASES)}")
    reports, failed = WORK / "reports", []
    for release in releases:
        with test_environment(session, release, options.python, keep_downloads=False) as (interpreter, variables):
            try:
                pytest(session, interpreter, variables, f"--junitxml={reports}/{release}-patched.xml", *arguments)
            except nox.command.CommandFailed:
                failed.append(release)
            if options.table:
                stock = [
                    "tests/tracing",
                    "-m",
                    "program",
                    "--tb=no",
                    "-rN",
                    f"--junitxml={reports}/{release}-stock.xml",
                ]
                pytest(session, interpreter, {**variables, "DYNAMO_SUBCLASS_FIX": "off"}, *stock, success_codes=[0, 1])
    if options.table:
        session.run(sys.executable, "tools/support_table.py", str(reports), *releases, external=True)
    if failed:
        session.error(f"tests failed on torch {', '.join(failed)}")
