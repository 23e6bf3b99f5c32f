import contextlib
import io
import logging
import warnings

import pytest
import torch
import torch.utils.cpp_extension  # Its import may print a line, which Inductor would cause inside a transcript.

from dynamo_subclass_fix.torch_api.release import RELEASE
from harness import Compiler, assert_same


@pytest.fixture(autouse=True)
def needs_the_patch():
    if RELEASE < (2, 4):
        pytest.skip("output is deferred from torch 2.4")


@pytest.fixture
def switched_on(monkeypatch):
    monkeypatch.setenv("DYNAMO_SUBCLASS_FIX_DEFER_OUTPUT", "1")


def _is_not_torchs(record):
    return not record.name.startswith("torch")


@contextlib.contextmanager
def _transcript():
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
    return _transcript


@pytest.fixture
def same_output():
    """Check that a program emits and returns the same, eager and compiled. Gives the graphs."""

    def check(program, calls=None, before_each=lambda: None, backend="aot_eager", fullgraph=True, **settings):
        compile, seen = Compiler(backend, fullgraph), []
        for run in (program, compile(program, **settings)):
            before_each()
            inputs = calls() if calls else [(torch.arange(3.0) + step,) for step in range(2)]
            with _transcript() as stream:
                results = [run(*arguments) for arguments in inputs]
            seen.append((stream.getvalue(), results))
        (want_text, want), (got_text, got) = seen
        assert want_text
        assert got_text == want_text
        assert_same(got, want)
        assert compile.graphs
        return compile.graphs

    return check


@pytest.fixture
def refused(same_output, monkeypatch):
    """Check that `fullgraph=True` gives this reason, and that with breaks allowed the switch changes nothing."""

    def check(program, reason, calls=None, **settings):
        with pytest.raises(torch._dynamo.exc.Unsupported) as raised, _transcript():
            Compiler()(program, **settings)(*(calls()[0] if calls else (torch.arange(3.0),)))
        error, texts = raised.value, []
        while error is not None:
            texts.append(str(error))
            error = error.__cause__ or error.__context__
        assert reason in "\n".join(texts)
        torch._dynamo.reset()
        monkeypatch.setenv("DYNAMO_SUBCLASS_FIX_DEFER_OUTPUT", "1")

        def scaled(x):
            return x * 2

        same_output(lambda *given: scaled(program(*given)), calls, fullgraph=False, **settings)

    return check
