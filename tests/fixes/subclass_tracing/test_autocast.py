"""A forward pass under autocast, and a backward pass outside it or inside."""

import contextlib
import functools

import pytest
import torch
import torch.utils.checkpoint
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


def check_refuses_only_a_backward_inside(same_as_eager, program, message):
    same_as_eager(gradient_of(program, around_forward=False))
    torch._dynamo.reset()
    with pytest.raises(RuntimeError, match=message):
        same_as_eager(gradient_of(program, around_forward=False, around_backward=True))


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


def function_with(compute, chooses_its_precision=False):
    class Function(Product):
        @staticmethod
        def backward(ctx, gradient):
            with torch.autocast("cpu", enabled=False) if chooses_its_precision else contextlib.nullcontext():
                return compute(gradient, *ctx.saved_tensors), None

    return lambda x, w: Function.apply(x, w).sin()


def two_dimensions(x, w):
    with torch.autocast("cpu", enabled=False):
        return (x @ w).sin()


def three_dimensions(x, w):
    with torch.autocast("cpu", enabled=False):
        return (x.view(2, 15, 30) @ (x * w).view(2, 30, 15)).sin()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.inductor)])
@pytest.mark.parametrize("program", [two_dimensions, three_dimensions, function_with(lambda g, w: (w @ g.T).T)])
def test_one_graph_serves_a_backward_inside_and_outside(same_as_eager, program, backend):
    def case(compile):
        compiled = compile(program)
        torch.manual_seed(0)
        return [gradient_of(compiled, around_backward=inside)(lambda same: same) for inside in (True, False, True)]

    same_as_eager(case, backend=backend)


def test_backward_that_chooses_its_precision_keeps_it(same_as_eager):
    program = function_with(lambda gradient, w: gradient @ w.T * 3.3, chooses_its_precision=True)
    same_as_eager(gradient_of(program, around_backward=True))


def test_backward_that_computes_on_with_a_product_runs_eagerly_or_is_checked(same_as_eager):
    case = gradient_of(function_with(lambda gradient, w: gradient @ w.T * 3.3), around_backward=True)
    same_as_eager(case, graphs=None)
    torch._dynamo.reset()
    with pytest.raises(RuntimeError, match=r"`backward\(\)` is called under `autocast`"):
        same_as_eager(case)


def test_backward_within_an_autocast_of_the_compiled_code(same_as_eager):
    def program(x, w):
        with torch.autocast("cpu"):
            two_dimensions(x, w).sum().backward()
        return x.grad

    same_as_eager(
        lambda compile: compile(program)(torch.randn(30, 30, requires_grad=True), Weight(torch.randn(30, 30))), None
    )


class InFullPrecision(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
    def forward(ctx, x, w):
        ctx.save_for_backward(x)
        return x @ w

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, grad):
        return None, ctx.saved_tensors[0].t() @ grad


def test_backward_inside_autocast_leaves_a_chosen_precision_alone(same_as_eager):
    def program(x, w):
        with torch.autocast("cpu"):
            return InFullPrecision.apply(x, w).sin()

    def case(compile):
        w = Weight(torch.randn(4, 4))
        result = compile(program)(torch.randn(3, 4), w)
        with torch.autocast("cpu"):
            result.sum().backward()
        return w.grad

    same_as_eager(case)


class Asking(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad * (2 if torch.is_autocast_enabled("cpu") else 1)


@pytest.mark.parametrize("is_inside", [False, True])
def test_backward_that_asks_is_told_where_it_was_called(same_as_eager, is_inside):
    def case(compile):
        w = Weight(torch.ones(2))
        with torch.autocast("cpu"):
            loss = compile(lambda w: Asking.apply(w * 1).sum())(w)
        with torch.autocast("cpu", enabled=is_inside):
            loss.backward()
        return w.grad

    same_as_eager(case, graphs=None)


def convolution(x, w):
    return torch.conv1d(x[None], w[..., None]).sin()


def twice_through_one_weight(x, w):
    return (x @ w).sin() + (x.cos() @ w).sin()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.inductor)])
@pytest.mark.parametrize(
    "program",
    [
        lambda x, w: (x @ w).sin() + x @ w.T,
        twice_through_one_weight,
        lambda x, w: (x.view(2, 15, 30) @ (x * w).view(2, 30, 15)).sin(),
        function_with(lambda g, w: (w @ g.T).T),
        lambda x, w: (w @ x[0]).sin(),
        lambda x, w: torch.utils.checkpoint.checkpoint(convolution, x, w, use_reentrant=False),
    ],
)
def test_forward_outside_serves_a_backward_inside_and_outside(same_as_eager, program, backend):
    def case(compile):
        compiled = compile(program)
        return [gradient_of(compiled, False, inside)(lambda same: same) for inside in (True, False, True)]

    same_as_eager(case, backend=backend)


@pytest.mark.parametrize(
    "program",
    [
        lambda x, w: torch.utils.checkpoint.checkpoint(twice_through_one_weight, x, w, use_reentrant=False),
        function_with(lambda gradient, w: gradient @ w.T * 3.3),
        function_with(lambda gradient, w: gradient @ w.T, chooses_its_precision=True),
        lambda x, w: Asking.apply(x * w),
        lambda x, w: torch.utils.checkpoint.checkpoint(torch.rnn_tanh_cell, x, x, w * 1, w * 2, use_reentrant=False),
    ],
)
def test_forward_outside_refuses_a_backward_inside_that_does_more_than_round(same_as_eager, program):
    check_refuses_only_a_backward_inside(same_as_eager, program, r"`backward\(\)` is called under `autocast`")


def test_checkpoint_around_compiled_code_runs_again_in_full_precision(same_as_eager):
    def case(compile):
        compiled = compile(twice_through_one_weight)
        around = functools.partial(torch.utils.checkpoint.checkpoint, compiled, use_reentrant=False)
        return gradient_of(around, around_forward=False, around_backward=True)(lambda same: same)

    same_as_eager(case)


@pytest.mark.parametrize(
    "program",
    [
        lambda x, w: torch.bilinear(x, x.cos(), w.view(1, 30, 30)),
        lambda x, w: torch.addmm(x, x, w, alpha=0.3),
        lambda x, w: torch.linalg.pinv(x[:4] * w[:4]),
    ],
)
def test_formula_that_computes_on_with_a_product_refuses_a_backward_inside(same_as_eager, program):
    check_refuses_only_a_backward_inside(
        same_as_eager, program, r"called under `autocast`, but the gradient of `\w+` was compiled"
    )


def test_device_without_autocast_is_compiled_under_it(recwarn):
    class OnMeta(nn.Parameter):
        pass

    compiled = torch.compile(lambda x, w: torch.nn.functional.linear(x, w), backend="aot_eager")
    x, w = torch.empty(3, 4, device="meta"), OnMeta(torch.empty(4, 4, device="meta"))
    with torch.autocast("cpu"):
        assert compiled(x, w).dtype is torch.float32
    assert not [each for each in recwarn if "runs eagerly" in str(each.message)]
