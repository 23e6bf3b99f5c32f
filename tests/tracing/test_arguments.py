"""How instances are handed to the compiled graph."""

import pytest
import torch
from subclass_zoo import Bare, Recording, Shifting, of, plain, weight
from torch import nn


class Movable(nn.Parameter):
    def to(self, *args, **kwargs):
        return super().to(*args, **kwargs) + 1


def classes_received(program, *arguments):
    received = []

    def backend(graph, _):
        def run(*inputs):
            received.append([type(value) for value in inputs])
            return graph(*inputs)

        return run

    compiled = torch.compile(program, backend=backend, fullgraph=True)
    for _ in range(2):
        compiled(*arguments)
    return received[-1]


@pytest.mark.parametrize("make", [of(Bare), of(Shifting), weight(), lambda: Movable(plain())])
def test_no_alias_is_made_where_no_override_can_fire(make):
    argument = make()
    assert classes_received(lambda x: x.cos() + 1, argument) == [type(argument)]


@pytest.mark.parametrize("backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.inductor)])
@pytest.mark.parametrize("trains", [True, False])
def test_override_fires_once_on_later_calls(same_as_eager, backend, trains):
    def case(compile):
        w, x, run = of(Recording)(), plain().requires_grad_(trains), compile(lambda w, x: (w.t(), x * w.add_(1)))
        for _ in range(3):
            Recording.calls.clear()
            results = run(w, x)
            if trains:
                results[1].as_subclass(torch.Tensor).sum().backward()
        return list(Recording.calls), results, w, x.grad

    same_as_eager(case, backend=backend)


def test_overridden_move_runs_once(same_result):
    same_result(lambda w: w.to(torch.float64), lambda: Movable(plain()), calls=2, backend="eager")


def test_custom_operator_keeps_dispatch(same_result):
    offset = of(Shifting)()

    @torch.library.custom_op("test_arguments::shift", mutates_args=())
    def shift(x: torch.Tensor) -> torch.Tensor:
        return x + offset.cos().as_subclass(torch.Tensor)

    shift.register_fake(torch.empty_like)
    same_result(lambda x, y: (x + 1, shift(y)), of(Bare), plain, calls=2)
