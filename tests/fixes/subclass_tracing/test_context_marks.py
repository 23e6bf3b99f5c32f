"""`mark_dirty` and `set_materialize_grads` in a graph with an instance."""

import pytest
import torch

from harness import needs_torch


class Weight(torch.nn.Parameter):
    pass


class AddInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, total, w):
        ctx.mark_dirty(total)
        total.add_(w)
        return total

    @staticmethod
    def backward(ctx, grad):
        return grad, grad * 2


class Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, first, second):
        return first * 2 if second is None else first + second


def ignore_the_result(total, w):
    total = total * 2
    AddInPlace.apply(total, w)
    return total.sin()


def use_the_result(total, w):
    total = total * 2
    total = AddInPlace.apply(total, w)
    return total.sin()


def write_an_input(total, w):
    return AddInPlace.apply(total, w)


def use_one_of_two_results(total, w):
    return Fork.apply(total)[0] @ w


def training(program):
    def case(compile):
        x, w = torch.randn(3, 3, requires_grad=True), Weight(torch.randn(3, 3))
        total = x * 1
        result = compile(program)(total, w)
        (result + total).sum().backward()
        return result, total, x.grad, w.grad

    return case


@pytest.mark.parametrize("program", [ignore_the_result, use_the_result, write_an_input, use_one_of_two_results])
def test_gradients_are_eagers(same_as_eager, program):
    same_as_eager(training(program), graphs=None)


def test_whole_graph_may_go_on_with_the_result(same_as_eager):
    same_as_eager(training(use_the_result))


def test_whole_graph_goes_on_with_the_tensor_that_was_marked_only_if_that_is_right(same_as_eager):
    try:
        same_as_eager(training(ignore_the_result))
    except torch._dynamo.exc.Unsupported as refusal:
        assert "marks a tensor dirty" in str(refusal)


def with_setup(setup):
    class Double(torch.autograd.Function):
        forward, setup_context = staticmethod(lambda x: x * 2), staticmethod(setup)

    return lambda w: Double.apply(w)


def frozen():
    return Weight(torch.ones(2), requires_grad=False)


@needs_torch(2, 6, "Dynamo passes such a forward a context")
def test_context_that_no_backward_reads_takes_any_mark(same_result):
    def setup(ctx, inputs, output):
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(output)
        ctx.save_for_backward(*inputs)
        inputs[0].is_trained = ctx.needs_input_grad[0]

    same_result(with_setup(setup), frozen)


def test_setup_that_cannot_be_traced_is_not_left_out(same_result):
    def setup(ctx, inputs, output):
        torch._dynamo.graph_break()
        inputs[0].is_seen = True

    same_result(with_setup(setup), frozen, graphs=None)
    torch._dynamo.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported):
        same_result(with_setup(setup), frozen)
