import pytest
import torch

from dynamo_subclass_fix.torch_api.release import RELEASE
from harness import Compiler


@pytest.fixture(autouse=True)
def needs_the_patch():
    if RELEASE < (2, 4):
        pytest.skip("output is deferred from torch 2.4")


@pytest.fixture
def switched_on(monkeypatch):
    monkeypatch.setenv("DYNAMO_SUBCLASS_FIX_DEFER_OUTPUT", "1")


@pytest.fixture
def refused(same_output, transcript, monkeypatch):
    """Check that `fullgraph=True` gives this reason, and that with breaks allowed the switch changes nothing."""

    def check(program, reason, calls=None, **settings):
        with pytest.raises(torch._dynamo.exc.Unsupported) as raised, transcript():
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
