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


def pinned(package, version, before_python_3_11):
    """For a tool whose current release has dropped the oldest Pythons."""
    return [f"{package}=={version}; python_version>='3.11'", f"{package}=={before_python_3_11}; python_version<'3.11'"]


def stack(bitsandbytes, transformers="4.49.0", peft="0.14.0", accelerate="1.4.0"):
    versions = {"bitsandbytes": bitsandbytes, "transformers": transformers, "peft": peft, "accelerate": accelerate}
    return [f"{package}=={version}" for package, version in versions.items()]


TESTING_EXTRA = ["expecttest==0.3.0", *pinned("hypothesis", "6.179.0", "6.141.1"), *pinned("pytest", "9.2.0", "8.4.2")]
TEST_TOOLS = [
    *TESTING_EXTRA,
    *pinned("hatchling", "1.33.0", "1.27.0"),
    *pinned("pytest-xdist", "3.9.0", "3.8.0"),
    *pinned("tqdm", "4.70.2", "4.70.1"),
]
MYPY = "mypy==2.5.0; python_version>='3.10'"
LINTERS = ["ruff==0.17.8", MYPY, "packaging==26.4", *TESTING_EXTRA]

SETUPTOOLS = pinned("setuptools", "84.2.1", "82.0.1")
NUMPY_2 = [*pinned("numpy", "2.4.6", "2.0.2"), *SETUPTOOLS]
NUMPY_1 = ["numpy==1.26.4", *SETUPTOOLS]
#: torch 2.11 and 2.12 ask for a setuptools before 82.
CAPPED_TOOLS = [*pinned("numpy", "2.4.6", "2.0.2"), "setuptools==81.0.0"]
OLD_TOOLS = ["numpy==1.26.4", "setuptools==69.5.1"]

PINNED_STACK = stack("0.46.1")
NEWEST_STACK = [*stack("0.51.0", "5.27.1", "0.22.0", "1.16.0"), "kernels==0.19.3"]
TRAINERS = ["trl==1.20.0", "datasets==5.2.0"]
FOR_DIFFUSERS = ["gguf==0.17.1", *pinned("pillow", "13.0.0", "11.3.0"), *pinned("requests", "2.34.2", "2.32.5")]
OTHERS_ON_2_6 = ["torchvision==0.21.0", "monai==1.5.0", "torchao==0.9.0", "diffusers==0.33.1", *FOR_DIFFUSERS, MYPY]
OTHERS_ON_2_16 = ["torchvision==0.29.2", "monai==1.6.2", "torchao==0.18.0", "diffusers==0.43.0", *FOR_DIFFUSERS]

#: Each release: its exact version, its newest Python, and the libraries that it is tested with.
#: tests/test_matrix.py checks that each patch is applied in at least one of these environments.
RELEASES = {
    "2.0": ("2.0.1", "3.10", OLD_TOOLS),
    "2.1": ("2.1.2", "3.11", OLD_TOOLS),
    "2.2": ("2.2.2", "3.11", OLD_TOOLS),
    "2.3": ("2.3.1", "3.11", OLD_TOOLS),
    "2.4": ("2.4.1", "3.12", NUMPY_1 + PINNED_STACK),
    "2.5": ("2.5.1", "3.12", NUMPY_1 + stack("0.46.1", "4.47.1")),
    "2.6": ("2.6.0", "3.13", NUMPY_2 + PINNED_STACK + OTHERS_ON_2_6),
    "2.7": ("2.7.1", "3.13", NUMPY_2 + stack("0.47.0")),
    "2.8": ("2.8.0", "3.13", NUMPY_2 + stack("0.48.2")),
    "2.9": ("2.9.1", "3.13", NUMPY_2 + stack("0.49.2", "4.57.1", "0.18.0")),
    "2.10": ("2.10.0", "3.13", NUMPY_2 + stack("0.50.2", "5.27.1", "0.22.0", "1.16.0")),
    "2.11": ("2.11.0", "3.13", CAPPED_TOOLS + NEWEST_STACK),
    "2.12": ("2.12.1", "3.13", CAPPED_TOOLS + NEWEST_STACK),
    "2.13": ("2.13.0", "3.13", NUMPY_2 + NEWEST_STACK),
    "2.14": ("2.14.1", "3.13", NUMPY_2 + NEWEST_STACK),
    "2.15": ("2.15.0", "3.13", NUMPY_2 + NEWEST_STACK),
    "2.16": ("2.16.0", "3.13", NUMPY_2 + NEWEST_STACK + TRAINERS + OTHERS_ON_2_16),
    "2.6-newest": ("2.6.0", "3.13", NUMPY_2 + NEWEST_STACK + TRAINERS),
    "2.8-newest": ("2.8.0", "3.13", NUMPY_2 + NEWEST_STACK + TRAINERS),
}
#: An old torch with the newest libraries runs only the tests that depend on those libraries.
LIBRARY_TESTS = [
    "tests/recipes",
    "tests/test_reproducers.py",
    "tests/patching/test_future_releases.py",
    "tests/diagnosis/test_real_models.py",
    "tests/cli/test_doctor.py",
    *(f"tests/fixes/test_{library}_*.py" for library in ("bitsandbytes", "transformers", "peft", "trl")),
]
#: Further versions of bitsandbytes beside a release's own, and the variable that tells the tests their folder.
SIDE_INSTALLS = {
    "2.4": ("NEWEST_BITSANDBYTES", ["0.50.2"]),
    "2.6": ("LEGACY_BITSANDBYTES", ["0.43.3", "0.44.1", "0.45.5"]),
}
TRACED_RELEASES = [release for release in list(RELEASES)[4:] if not release.endswith("-newest")]
CI_RELEASES = ["2.4", "2.6", "2.6-newest", "2.16"]
SLOW_RELEASES = ["2.6", "2.6-newest", "2.16"]
TABLE_RELEASES = ["2.6", "2.6-newest", "2.16"]
#: The programs that docs/support.md counts.
PROGRAMS = ["tests/fixes/subclass_tracing", "tests/fixes/wrapper_subclasses", "-m", "program"]


def uv(session, *arguments, **environment):
    # With the system's certificates, uv also works behind a proxy that has its own authority.
    session.run(
        "uv",
        "--quiet",
        *map(str, arguments),
        env={"UV_SYSTEM_CERTS": "1", "UV_HTTP_TIMEOUT": "300", **environment},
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
    session.log(f"Installing into {folder}. A torch release that is not cached is a download of up to 3 GB.")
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
        if release.endswith("-newest"):
            variables["PYTEST_ADDOPTS"] = f"-o 'testpaths={' '.join(LIBRARY_TESTS)}'"
        if release in SIDE_INSTALLS:
            variable, versions = SIDE_INSTALLS[release]
            variables[variable] = str(folder / "side")
            for side in versions:
                target = ["--target", folder / "side" / side, f"bitsandbytes=={side}"]
                uv(session, "pip", "install", "--python", interpreter, "--no-deps", *target, **cache)
        yield interpreter, variables
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def pytest(session, interpreter, variables, *arguments, **options):
    workers = ["--numprocesses", str(min(os.cpu_count() or 1, 4)), "--dist", "worksteal"]
    session.run(interpreter, "-m", "pytest", "--quiet", *workers, *arguments, env=variables, external=True, **options)


def passes(session, interpreter, variables, *arguments):
    """Run pytest, and leave a failure to the caller, so that the other releases still run."""
    try:
        pytest(session, interpreter, variables, *arguments)
    except nox.command.CommandFailed:
        return False
    return True


def parser_for(task, default):
    """Reads `--torch`. It takes no abbreviations, as the arguments that it does not know go to pytest."""

    def releases(text):
        if unknown := [release for release in text.split(",") if release not in RELEASES]:
            raise argparse.ArgumentTypeError(f"no release {unknown[0]!r}; choose from {', '.join(RELEASES)}")
        return text.split(",")

    parser = argparse.ArgumentParser(
        prog=f"python tasks.py {task}", epilog="Further arguments go to pytest.", allow_abbrev=False
    )
    description = f"a release or several, such as 2.6 or 2.5,2.9 (default: {', '.join(default)})"
    parser.add_argument("--torch", type=releases, default=default, metavar="RELEASES", help=description)
    return parser


def run_tests(session, default_releases, *selection):
    options, arguments = parser_for(session.name, default_releases).parse_known_args(session.posargs)
    failed = []
    for release in options.torch:
        with test_environment(session, release) as (interpreter, variables):
            if not passes(session, interpreter, variables, *selection, *arguments):
                failed.append(release)
    report(session, failed)


def report(session, failed):
    if failed:
        session.error(f"tests failed on torch {', '.join(failed)}")


def run_on_pinned_stack(session, script):
    everything = [f"torch=={RELEASES['2.6'][0]}", *PINNED_STACK, *SETUPTOOLS, "--editable", ROOT]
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
    """ruff on all code, and mypy on the source against torch 2.6."""
    python = sys.executable if (3, 10) <= sys.version_info[:2] <= (3, 13) else "3.11"  # Both mypy and torch must run.
    interpreter = make_environment(session, WORK / "lint", python, LINTERS)
    # mypy only reads torch, so its gigabytes of dependencies can stay away.
    uv(session, "pip", "install", "--python", interpreter, "--no-deps", f"torch=={RELEASES['2.6'][0]}")
    for command in (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"]):
        session.run(interpreter, "-m", *command, external=True)


@nox.session
def test(session):
    """The tests, by default on the oldest, the main and the newest release."""
    run_tests(session, CI_RELEASES)


@nox.session
def slow(session):
    """The tests that are marked slow, by default on the main and the newest release."""
    run_tests(session, SLOW_RELEASES, "--slow", "-m", "slow")


@nox.session
def matrix(session):
    """The tests on any or all releases, removing each environment and its downloads."""
    parser = parser_for("matrix", TRACED_RELEASES)
    parser.add_argument("--python", help="a version, such as 3.9, or a path")
    parser.add_argument("--table", action="store_true", help="also run stock torch, and update docs/support.md")
    options, arguments = parser.parse_known_args(session.posargs)
    reports, failed = WORK / "reports", []
    for release in options.torch:
        with test_environment(session, release, options.python, keep_downloads=False) as (interpreter, variables):
            if not passes(session, interpreter, variables, f"--junitxml={reports}/{release}-patched.xml", *arguments):
                failed.append(release)
            if options.table:
                stock = [*PROGRAMS, "--tb=no", "-rN", f"--junitxml={reports}/{release}-stock.xml"]
                pytest(session, interpreter, {**variables, "DYNAMO_SUBCLASS_FIX": "off"}, *stock, success_codes=[0, 1])
    if options.table:
        session.run(sys.executable, "tools/support_table.py", str(reports), *options.torch, external=True)
    report(session, failed)


@nox.session
def models(session):
    """Train each architecture and recipe, stock and patched, and update the table of docs/models.md."""
    options = parser_for("models", TABLE_RELEASES).parse_args(session.posargs)
    for release in options.torch:
        with test_environment(session, release) as (interpreter, variables):
            session.run(interpreter, "tools/models_table.py", env=variables, external=True)


@nox.session
def newest(session):
    """Try the newest release of every library, unpinned, and say what has moved."""
    options, arguments = parser_for("newest", ["2.6-newest"]).parse_known_args(session.posargs)
    libraries, failed = [requirement.partition("==")[0] for requirement in NEWEST_STACK + TRAINERS], []
    for release in options.torch:
        with test_environment(session, release) as (interpreter, variables):
            upgrades = [f"--upgrade-package={library}" for library in libraries]
            uv(
                session,
                "pip",
                "install",
                "--python",
                interpreter,
                *upgrades,
                *libraries,
                f"torch=={RELEASES[release][0]}",
            )
            session.run(interpreter, "tools/what_has_moved.py", *NEWEST_STACK, *TRAINERS, env=variables, external=True)
            if not passes(session, interpreter, variables, *arguments):
                failed.append(release)
    report(session, failed)
