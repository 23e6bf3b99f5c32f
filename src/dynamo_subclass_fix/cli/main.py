"""Chooses the command, and turns a mistake on the command line into one line and status 2."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

from dynamo_subclass_fix import __version__
from dynamo_subclass_fix.cli.errors import UsageError
from dynamo_subclass_fix.cli.output import discard_the_rest

PROGRAM = "dynamo-subclass-fix"
COMMANDS = {
    "status": "list each patch, its state here, and the reason",
    "doctor": "print what a bug report needs, and check that a subclass compiles to eager's result",
    "run": "run an unedited program with the patches on",
    "explain": "run an unedited program, and report its graphs, breaks and recompilations",
    "check": "test a tensor subclass against the laws that compiled code relies on",
}
_ENDED_BY_SIGPIPE = 141  # as a shell reports it


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def _parse_command(words: Sequence[str]) -> str:
    width = max(map(len, COMMANDS))
    parser = _Parser(
        prog=PROGRAM,
        usage="%(prog)s [-h] [--version] COMMAND ...",
        description="commands:\n" + "\n".join(f"  {name:{width}}  {job}" for name, job in COMMANDS.items()),
        epilog=f"`{PROGRAM} COMMAND --help` describes one command.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    parser.add_argument("command", nargs="?", help=argparse.SUPPRESS)
    command: str | None = parser.parse_args(words[:1]).command
    if command is None or command not in COMMANDS:
        problem = "no command given" if command is None else f"no command is named {command!r}"
        raise UsageError(f"{problem}; the commands are {', '.join(COMMANDS)}")
    return command


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else list(argv)
    try:
        name = _parse_command(words)
        # Only the chosen command is imported: some need torch, and `status` must work without it.
        command = importlib.import_module(f"{__package__}.{name}")
        parser = _Parser(prog=f"{PROGRAM} {name}", description=COMMANDS[name], allow_abbrev=False)
        command.add_arguments(parser)
        status: int = command.run(parser.parse_args(words[1:]))
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        discard_the_rest()
        return _ENDED_BY_SIGPIPE
    except UsageError as error:
        print(f"{PROGRAM}: {error}", file=sys.stderr)
        return 2
