import logging
import warnings

import pytest
import torch
import torch.distributed
from torch.utils.checkpoint import checkpoint

from harness import Compiler, assert_same

log = logging.getLogger("tests.failing")
INDUCTOR = pytest.param("inductor", marks=[pytest.mark.inductor, pytest.mark.slow])
GOOD, BAD = torch.tensor([0]), torch.tensor([100])


@pytest.fixture
def same_until_failure(transcript):
    """Check that each call emits eager's output, and that the same calls raise. Gives eager's output."""

    def check(program, calls, backend="aot_eager", fullgraph=True, **settings):
        texts = []
        for run in (program, Compiler(backend, fullgraph)(program, **settings)):
            torch.manual_seed(0)
            with transcript() as stream:
                for arguments in calls():
                    try:
                        run(*arguments)
                    except (IndexError, RuntimeError):
                        stream.write("raised\n")
            texts.append(stream.getvalue())
        assert "raised" in texts[0]
        assert texts[1] == texts[0]
        return texts[0]

    return check


@pytest.mark.parametrize("backend", ["eager", "aot_eager", INDUCTOR])
def test_output_stops_at_the_failing_operation(same_until_failure, backend):
    def program(x, first, second, step):
        print("start", x)
        y = x.add_(1) * 2
        print(f"step {step}: {y.sum().item():.1f}", x)
        y = y[first] + 1
        log.warning("between %s", y, stacklevel=2)
        warnings.warn("between", RuntimeWarning, stacklevel=1)
        y = y[second] + 1
        print("end", y)
        return y

    def calls():
        pairs = [(BAD, GOOD), (GOOD, BAD), (GOOD, GOOD)]
        return [(torch.arange(3.0), a.clone(), b.clone(), step) for step, (a, b) in enumerate(pairs)]

    assert same_until_failure(program, calls, backend).count("end") == 1


def test_sizes_random_values_and_autocast_are_eagers(same_until_failure):
    def program(x, index):
        y = torch.nn.functional.dropout(x @ x.t())
        print(x.shape[0], y.shape, y.size(1) * 2, y)
        return y[index]

    with torch.autocast("cpu"):
        same_until_failure(program, lambda: [(torch.ones(size, 2), BAD) for size in (3, 4)], dynamic=True)


def test_bar_is_drawn_as_far_as_eager_gets(same_until_failure):
    tqdm = pytest.importorskip("tqdm").tqdm

    def program(x, indices):
        for index in tqdm(indices, bar_format="{n}/{total}", mininterval=0, miniters=1):
            x = x + x[index]
        return x

    text = same_until_failure(program, lambda: [(torch.ones(2), [GOOD, BAD, GOOD.clone()])])
    assert "1/3" in text
    assert "2/3" not in text


def test_frame_resumed_after_a_break_keeps_its_output(same_until_failure, switched_on):
    def program(x, index, name):
        x = x + 1
        torch._dynamo.graph_break()
        print(name, x * 2)
        return x[index]

    same_until_failure(program, lambda: [(torch.ones(2), BAD, "late")], fullgraph=False)


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 2)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, index, is_quiet):
        self.calls.add_(1)
        y = checkpoint(self.linear, self.norm(x), use_reentrant=False)
        if not is_quiet:
            print(self.calls, y.detach())
        with torch.no_grad():
            y = y[index]
            if not is_quiet:
                print("unreached")
        return y


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_finding_the_output_changes_nothing_else(transcript, backend):
    def attempt(compile, is_quiet):
        torch.manual_seed(0)
        model = Counting()
        with torch.enable_grad(), transcript() as stream:
            with pytest.raises(IndexError):
                compile(model)(torch.randn(3, 2), BAD, is_quiet)
            return stream.getvalue(), (dict(model.state_dict()), torch.is_grad_enabled(), torch.rand(1))

    text, state = attempt(Compiler(backend), is_quiet=False)
    assert text == attempt(lambda model: model, is_quiet=False)[0]
    assert_same(state, attempt(Compiler(backend), is_quiet=True)[1])


@pytest.mark.skipif(not torch.distributed.is_available(), reason="this torch has no collectives")
def test_collective_is_not_repeated_and_what_needs_it_is_listed(transcript, tmp_path):
    def program(x, index):
        y = x + 1
        print("local", y)
        torch.distributed.all_reduce(y)
        print("summed", y)
        return y[index]

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        with transcript() as stream, pytest.raises(IndexError):
            Compiler()(program)(torch.ones(1), BAD)
    finally:
        torch.distributed.destroy_process_group()
    first, notice, place = stream.getvalue().splitlines()
    assert first == "local tensor([2.])"
    assert "the output of these lines could not be worked out again" in notice
    assert place == f'  {__file__}:{program.__code__.co_firstlineno + 4}: print("summed", y)'
