"""Mistakes on the command line."""


class UsageError(Exception):
    """The command cannot start as asked. Shown as one line, with exit status 2."""
