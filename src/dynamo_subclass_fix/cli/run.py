"""`run`: the program, as `python` would run it, with the patches on in each of its processes."""

from __future__ import annotations

import argparse
import os

from dynamo_subclass_fix.cli.program import add_program_arguments, command_for, environment_for
from dynamo_subclass_fix.cli.supervisor import Supervisor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] (script.py | -m module) [args ...]"
    add_program_arguments(parser)


def run(args: argparse.Namespace) -> int:
    command = command_for(args)
    if os.name == "posix":
        os.execve(command[0], command, environment_for())
    with Supervisor() as supervisor:  # Windows cannot replace a process.
        return supervisor.run(command, environment_for())
