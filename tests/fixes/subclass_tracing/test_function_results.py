"""What autograd makes of the results of an `autograd.Function`, and of its writes."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from harness import needs_torch


class Weight(nn.Parameter):
    pass


class Tagged(torch.Tensor):
    pass


each_class = pytest.mark.parametrize(
    "make",
    [lambda: Weight(torch.randn(3)), lambda: torch.randn(3).as_subclass(Tagged).requires_grad_()],
    ids=["Parameter", "Tensor"],
)


class Through(torch.autograd.Function):
    @staticmethod
    def forward(ctx, w):
        return w

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def gradient_of(program, make, x_is_trained=True):
    def case(compile):
        x, w = torch.randn(3, requires_grad=x_is_trained), make()
        compile(program)(x, w).sum().backward()
        return w, w.grad

    return case


@each_class
def test_argument_comes_back_detached_under_no_grad(same_as_eager, make):
    def program(x, w):
        with torch.no_grad():
            same = Through.apply(w)
        return x * w + same

    same_as_eager(gradient_of(program, make))


@each_class
def test_frozen_argument_comes_back_as_a_view(same_as_eager, make):
    def case(compile):
        w = make().requires_grad_(False)
        w.scale = 2
        return compile(lambda w: Through.apply(w))(w), w

    same_as_eager(case)


@each_class
def test_weight_that_is_no_argument_gets_no_gradient(same_as_eager, make):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weights):
            return x * weights[0]

    program = gradient_of(lambda x, w: Product.apply(x, [w]) * w, make, x_is_trained=False)
    same_as_eager(program, graphs=None)


@each_class
def test_weight_that_the_forward_clips_keeps_its_gradient(same_as_eager, make):
    class Clip(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            w.data.clamp_(-0.5, 0.5)
            return x * w

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2, gradient * 3

    same_as_eager(gradient_of(lambda x, w: Clip.apply(x, w), make))


def test_forward_runs_without_grad_mode_although_nothing_is_trained(same_as_eager):
    class Asking(torch.autograd.Function):
        @staticmethod
        def forward(ctx, w):
            return w * (2 if torch.is_grad_enabled() else 3)

    same_as_eager(lambda compile: compile(lambda w: Asking.apply(w) + w)(Weight(torch.ones(3), False)), graphs=None)


@needs_torch(2, 6, "Dynamo does not trace it")
def test_context_is_set_up_although_nothing_is_trained(same_as_eager):
    class Tagging(torch.autograd.Function):
        @staticmethod
        def forward(x, factor):
            return x * factor

        @staticmethod
        def setup_context(ctx, inputs, output):
            x, ctx.factor = inputs
            ctx.save_for_backward(x)
            output.tag = ctx.factor

    same_as_eager(lambda compile: compile(lambda x: Tagging.apply(x, 3))(torch.ones(3).as_subclass(Tagged)))


SHARING = {
    "beside its argument": lambda w: (hidden := w * w, Through.apply(hidden)),
    "twice": lambda w: (Through.apply(hidden := w * w), Through.apply(Through.apply(hidden))),
    "two views of it": lambda w: ((passed := Through.apply(w * w))[0], passed[1]),
    "a view of an input": lambda w: (Through.apply(w)[0],),
    "in a checkpoint": lambda w: (hidden := w * w, checkpoint(Through.apply, hidden, use_reentrant=False)),
}
APART = {
    "an input": lambda w: (Through.apply(w), w),
    "alone": lambda w: (Through.apply(w * w)[0],),
    "computed with": lambda w: (hidden := w * w, Through.apply(hidden) * 3),
}


def gradient_from_all_results(program, make):
    def case(compile):
        w = make()
        sum(result.sum() for result in compile(program)(w)).backward()
        return w.grad

    return case


@pytest.mark.filterwarnings("ignore:dynamo_subclass_fix")
@each_class
@pytest.mark.parametrize("program", SHARING.values(), ids=SHARING)
def test_argument_that_comes_back_keeps_the_backward_among_results_in_its_memory(same_as_eager, make, program):
    same_as_eager(gradient_from_all_results(program, make), graphs=None)


@each_class
@pytest.mark.parametrize("program", APART.values(), ids=APART)
def test_argument_that_comes_back_is_otherwise_compiled(same_as_eager, make, program):
    same_as_eager(gradient_from_all_results(program, make))
