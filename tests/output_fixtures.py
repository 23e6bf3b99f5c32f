"""Fixtures that compare what a program prints, warns and logs, eager and compiled."""

import contextlib
import io
import logging
import warnings

import pytest
import torch
import torch.utils.cpp_extension  # Its import may print a line, which Inductor would cause inside a transcript.

from harness import Compiler, assert_same


def _is_not_torchs(record):
    return not record.name.startswith("torch")


@contextlib.contextmanager
def recorded_output():
    """Everything printed, warned and logged, in order, with the places that it is blamed on."""
    stream = io.StringIO()

    def show(message, category, filename, lineno, file=None, line=None):
        # The programs' category. Others are the compiler's own, as is one about its guards on Python 3.13.0.
        if category is RuntimeWarning and filename != torch._dynamo.guards.__file__:
            stream.write(f"{filename}:{lineno}: {message}\n")

    handler = logging.StreamHandler(stream)
    handler.setFormatter(logging.Formatter("%(levelname)s %(pathname)s:%(lineno)d %(funcName)s: %(message)s"))
    # Dynamo has handlers of its own, which on new releases follow a redirected stderr.
    handlers = [handler, *logging.getLogger("torch._dynamo").handlers]
    for each in handlers:
        each.addFilter(_is_not_torchs)
    logging.root.addHandler(handler)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(stream), contextlib.redirect_stderr(stream):
            warnings.simplefilter("always", RuntimeWarning)
            warnings.showwarning = show
            yield stream
    finally:
        logging.root.removeHandler(handler)
        for each in handlers:
            each.removeFilter(_is_not_torchs)


@pytest.fixture
def transcript():
    return recorded_output


@pytest.fixture
def same_output():
    """Check that a program emits and returns the same, eager and compiled. Gives the graphs."""

    def check(program, calls=None, before_each=lambda: None, backend="aot_eager", fullgraph=True, **settings):
        compile, seen = Compiler(backend, fullgraph), []
        for run in (program, compile(program, **settings)):
            before_each()
            inputs = calls() if calls else [(torch.arange(3.0) + step,) for step in range(2)]
            with recorded_output() as stream:
                results = [run(*arguments) for arguments in inputs]
            seen.append((stream.getvalue(), results))
        (want_text, want), (got_text, got) = seen
        assert want_text
        assert got_text == want_text
        assert_same(got, want)
        assert compile.graphs
        return compile.graphs

    return check
