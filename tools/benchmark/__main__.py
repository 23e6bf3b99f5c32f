"""Measure speed, memory and overhead beside eager and stock torch, on the installed torch release.

Every variant runs in a process of its own, on one thread. They take turns, and times are CPU times,
or wall times on a GPU.
"""

import argparse
import importlib.metadata
import importlib.util
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs" / "performance.md"
sys.path.append(str(ROOT / "tests"))  # For the models that the tests use too.

import report  # noqa: E402
from sections import SECTIONS  # noqa: E402


def parse_arguments():
    listing = "\n".join(f"  {name:<19} {section.__doc__}" for name, section in SECTIONS.items())
    parser = argparse.ArgumentParser(
        prog="python tools/benchmark",
        description=__doc__,
        epilog=f"sections:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help="what to measure (default: all but gpu)")
    add("--rounds", type=int, default=21, help="turns that each variant takes (default: %(default)s)")
    add(
        "--layers",
        type=int,
        default=30,
        help="depth of the model in the depth and peak sections (default: %(default)s)",
    )
    add("--write", action="store_true", help="put the tables and the chart in docs/performance.md")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections).difference(SECTIONS):
        parser.error(f"no section is named {', '.join(sorted(unknown))}; choose from {', '.join(SECTIONS)}")
    if arguments.rounds < 3 or arguments.layers < 1:
        parser.error("--rounds must be at least 3, and --layers at least 1")
    packages = ("dynamo_subclass_fix", "bitsandbytes", "peft", "transformers")
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        parser.error(f"install {', '.join(missing)} first")
    return arguments


def main():
    arguments = parse_arguments()
    release = ".".join(importlib.metadata.version("torch").split(".")[:2])
    for name in arguments.sections or [name for name in SECTIONS if name != "gpu"]:
        table = SECTIONS[name](arguments)
        print(f"\n{SECTIONS[name].__doc__}\n\n{table.markdown()}\n", flush=True)
        if arguments.write:
            report.write(PAGE, name, release, table)


if __name__ == "__main__":
    main()
