import logging
import random
import warnings

import pytest
import torch
import torch.distributed
from torch.utils.checkpoint import checkpoint

from dynamo_subclass_fix.deferred_output import generators
from harness import Compiler, assert_same

log = logging.getLogger("tests.failing")
INDUCTOR = pytest.param("inductor", marks=[pytest.mark.inductor, pytest.mark.slow])
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GOOD, BAD = torch.tensor([0]), torch.tensor([100])


@pytest.fixture
def same_until_failure(transcript):
    """Check that each call emits eager's output, and that the same calls raise. Gives eager's output."""

    def check(program, calls, backend="aot_eager", fullgraph=True, **settings):
        texts = []
        for run in (program, Compiler(backend, fullgraph)(program, **settings)):
            torch.manual_seed(0)
            random.seed(0)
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


def test_nested_bars_are_closed_from_the_innermost(same_until_failure):
    tqdm = pytest.importorskip("tqdm").tqdm

    def program(x, index):
        with tqdm(total=1, bar_format="first"), tqdm(total=1, bar_format="second"):
            for _ in tqdm(range(2), bar_format="third"):
                x = x[index]
        return x

    same_until_failure(program, lambda: [(torch.ones(2), BAD)])


def test_pythons_random_numbers_are_shown(same_until_failure):
    def program(x, index):
        print(random.randint(0, 999))
        y = x + 1
        print(random.uniform(0, 1), y)
        return y[index]

    same_until_failure(program, lambda: [(torch.ones(2), index.clone()) for index in (GOOD, BAD)])


@pytest.mark.parametrize(
    "draw",
    [torch.rand_like, torch.Tensor.bernoulli, lambda x: x.clone().normal_(), torch.nn.functional.gumbel_softmax],
    ids=["function", "method", "in place", "python"],
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def test_generator_is_rewound_for_the_output_and_then_left_as_it_was(transcript, draw, device):
    def program(x, factor):
        y = draw(x)
        print(y)
        return y, torch.linalg.cholesky(factor)

    seen = []
    for run in (program, Compiler("eager")(program)):
        torch.manual_seed(0)
        with transcript() as stream, pytest.raises(torch.linalg.LinAlgError):
            run(torch.full((32,), 0.5, device=device), -torch.eye(2, device=device))
        seen.append((stream.getvalue(), torch.rand(2, device=device).tolist()))
    assert seen[1] == seen[0]


def test_graph_that_draws_nothing_reads_no_generator(same_output, monkeypatch):
    def program(x):
        y = torch.sin(x).sum() * 2
        print(y)
        return y + torch.rand(()) * 0

    reads = []
    monkeypatch.setattr(generators, "states_now", reads.append)
    same_output(program)
    assert reads == []


def test_default_device_is_eagers(same_until_failure):
    def program(x, index):
        print(torch.ones(2))
        return x[index]

    x = torch.ones(2)
    with torch.device("meta"):
        same_until_failure(program, lambda: [(x, BAD)], "eager")


def test_parameters_made_in_inference_mode_are_shown(same_until_failure):
    def program(x, index):
        y = layer(x)
        print(layer.bias, y)
        return y[index]

    with torch.inference_mode():
        layer = torch.nn.Linear(2, 2)
        same_until_failure(program, lambda: [(torch.ones(2), index.clone()) for index in (GOOD, BAD)], "eager")


def test_output_that_there_is_no_memory_for_is_listed(transcript):
    room = [True]

    @torch.library.custom_op("tests_deferred::large", mutates_args=())
    def large(x: torch.Tensor) -> torch.Tensor:
        if not room:
            raise torch.cuda.OutOfMemoryError
        room.pop()
        return x.clone()

    large.register_fake(torch.empty_like)

    def program(x):
        y = large(x)
        print("reached", y)
        return torch.linalg.cholesky(y)

    with transcript() as stream, pytest.raises(torch.linalg.LinAlgError):
        Compiler("eager")(program)(-torch.eye(2))
    assert stream.getvalue().endswith('print("reached", y)\n')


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
