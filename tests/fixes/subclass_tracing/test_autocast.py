"""A forward pass under autocast, and a backward pass outside it."""

import contextlib

import pytest
import torch
from torch import nn


class Weight(nn.Parameter):
    pass


def gradient_of(program, around_forward=True, around_backward=False):
    def case(compile):
        x, w = torch.randn(30, 30, requires_grad=True), Weight(torch.randn(30, 30), requires_grad=False)
        with torch.autocast("cpu", enabled=around_forward):
            loss = compile(program)(x, w).sum()
        with torch.autocast("cpu") if around_backward else contextlib.nullcontext():
            loss.backward()
        return x.grad

    return case


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(w)
        return (x @ w).float()

    @staticmethod
    def backward(ctx, gradient):
        (w,) = ctx.saved_tensors
        first = gradient @ w.T
        return first @ w.to(first.dtype), None


class MixedProduct(Product):
    @staticmethod
    def backward(ctx, gradient):
        return (gradient.bfloat16() @ ctx.saved_tensors[0].T).float(), None


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.inductor)])
def test_part_in_full_precision_has_its_gradient_in_full_precision(same_as_eager, backend):
    def program(x, w):
        with torch.autocast("cpu", enabled=False):
            return (x @ w).sin()

    same_as_eager(gradient_of(program), backend=backend)


def test_own_backward_runs_outside_autocast(same_as_eager):
    same_as_eager(gradient_of(lambda x, w: Product.apply(x, w)))


def test_own_backward_before_the_first_subclass(same_as_eager):
    plain = torch.randn(30, 30)
    same_as_eager(gradient_of(lambda x, w: Product.apply(x, plain) * w))


def test_own_backward_under_an_autocast_of_the_compiled_code(same_as_eager):
    def program(x, w):
        with torch.autocast("cpu"):
            return Product.apply(x, w)

    same_as_eager(gradient_of(program, around_forward=False))


def test_backward_that_needs_autocast_keeps_it(same_as_eager):
    same_as_eager(gradient_of(lambda x, w: MixedProduct.apply(x, w), around_backward=True))
