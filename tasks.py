"""Set everything up and run a task. It needs nothing but Python.

    python tasks.py example [--help]     fine-tune a small model in 4 bits, on torch 2.6
    python tasks.py test [--help]        the tests, on torch 2.4, 2.6 and 2.16, and on 2.6 with the newest libraries
    python tasks.py test --torch 2.6     on one release; further arguments go to pytest
    python tasks.py slow [--help]        the tests that are marked slow, on torch 2.6 and 2.16
    python tasks.py lint                 ruff and mypy
    python tasks.py matrix [--help]      the tests on any or all releases
    python tasks.py newest [--help]      try the newest release of every library, and say what has moved
    python tasks.py models [--help]      the table of architectures and recipes in docs/models.md
    python tasks.py benchmark [--help]   speed and memory, on torch 2.6

The tasks are the sessions of noxfile.py. This script installs nox and uv under .nox/ and calls them.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
TOOLS = ROOT / ".nox" / "tools"
PROGRAMS = TOOLS / ("Scripts" if os.name == "nt" else "bin")
REQUIREMENTS = ["nox==2026.12.24" if sys.version_info >= (3, 10) else "nox==2026.4.10", "uv==0.13.15"]


def install_tools():
    marker, wanted = TOOLS / "installed", " ".join(REQUIREMENTS)
    if not marker.exists() or marker.read_text(encoding="utf-8") != wanted:
        print(f"Installing nox and uv into {TOOLS}", flush=True)
        venv.create(TOOLS, with_pip=True, clear=True)
        subprocess.run([PROGRAMS / "python", "-m", "pip", "install", "--quiet", *REQUIREMENTS], check=True)
        marker.write_text(wanted, encoding="utf-8")


def main():
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        print(__doc__)
        return 0 if sys.argv[1:] in (["-h"], ["--help"]) else 2
    install_tools()
    environment = {**os.environ, "PATH": f"{PROGRAMS}{os.pathsep}{os.environ.get('PATH', '')}"}
    command = [PROGRAMS / "nox", "--noxfile", ROOT / "noxfile.py", "--session", sys.argv[1], "--", *sys.argv[2:]]
    return subprocess.run(command, env=environment, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
