"""What a step in place changes about a plain tensor, in a graph with an instance."""

import operator

import pytest
import torch


class Weight(torch.nn.Parameter):
    pass


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


def assign_a_row(target, w):
    target[0] = w[0]


def add_to_a_row(target, w):
    target[0].add_(w[0])


def multiply(target, w):
    target.mul_(w)


def add_to_a_list(target, w):
    torch._foreach_add_([target], [w])


@pytest.mark.filterwarnings("ignore:.*gives a history to a tensor that has views")
@pytest.mark.parametrize("is_viewed", [False, True], ids=["target", "view"])
@pytest.mark.parametrize("write", [assign_a_row, add_to_a_row, multiply, add_to_a_list, operator.iadd])
def test_write_of_a_weight_makes_a_plain_tensor_require_grad(same_as_eager, write, is_viewed):
    def program(x, w):
        target = x * 2
        used = target.t() if is_viewed else target
        write(target, w)
        return Reverse.apply(used), used.requires_grad

    def case(compile):
        w = Weight(torch.randn(3, 3))
        y, requires_grad = compile(program)(torch.randn(3, 3), w)
        y.sum().backward()
        return y, requires_grad, w.grad

    # The compiler would leave the view without a gradient, so that graph never reaches it.
    same_as_eager(case, graphs=0 if is_viewed and write is add_to_a_list else 1)


def test_item_that_is_assigned_before_the_first_instance_gives_a_history(same_result):
    def program(x, row, w):
        target = x * 2
        target[0] = row
        return w * 2, target.requires_grad, target.is_leaf

    same_result(program, lambda: torch.ones(3, 3), torch.ones(3).requires_grad_, lambda: Weight(torch.ones(3)))


@pytest.mark.parametrize(
    "change", [lambda y: y.t_(), lambda y: y.unsqueeze_(0), lambda y: y.detach_()], ids=["t_", "unsqueeze_", "detach_"]
)
def test_plain_tensor_that_changes_in_place_says_so(same_as_eager, change):
    def program(x, w):
        y = x * 2
        change(y)
        return w * len(y), tuple(y.shape), y.stride(), y.is_contiguous(), y.requires_grad

    same_as_eager(lambda compile: compile(program)(torch.ones(2, 3, requires_grad=True), Weight(torch.ones(3))))


@pytest.mark.parametrize("assign", [lambda y, new: setattr(y, "data", new), torch.Tensor.set_], ids=["data", "set_"])
def test_plain_tensor_that_is_given_other_memory_has_its_size(same_as_eager, assign):
    def program(history, w):
        assign(history, torch.cat([history.data, w.data]))
        return history.sum(0) / history.shape[0]

    def case(compile):
        history, w, run = torch.zeros(1, 3), Weight(torch.ones(2, 3), False), compile(program)
        return [run(history, w) for _ in range(3)], history

    same_as_eager(case, graphs=None)


def test_plain_data_may_be_given_another_dtype(same_as_eager):
    def program(bias, w):
        y = w * 2
        bias.data = bias.data.to(y.dtype)
        return y + bias, bias

    same_as_eager(lambda compile: compile(program)(torch.ones(3).double(), Weight(torch.ones(3), False)), graphs=None)


@pytest.mark.parametrize("index", [1, slice(2), torch.tensor([0, 2])], ids=["int", "slice", "tensor"])
def test_any_index_may_take_a_weight(same_result, index):
    def program(x, w):
        target = x * 2
        target[index] = w
        return target

    same_result(program, lambda: torch.ones(3, 3), lambda: Weight(torch.ones(3)))
