"""Assigning `.data` and writing through it, in eager's order with other assignments and with backward."""

import pytest
import torch
import torch.nn.functional as F
from subclass_zoo import Bare, Shifting, Weight

from harness import Compiler


class OwnSum(torch.nn.Parameter):
    def sum(self):
        return super().sum() * 2


KINDS = {
    "own method": OwnSum,
    "parameter": lambda values: Weight(values),
    "default dispatch": lambda values: values.as_subclass(Bare).requires_grad_(),
    "own dispatch": lambda values: torch.Tensor._make_subclass(Shifting, values, True),
}
BACKENDS = ["aot_eager", "aot_eager_decomp_partition", "eager"]
every_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


def leaf():
    return torch.randn(3, requires_grad=True)


def outcome_of_backward(loss, *leaves):
    try:
        loss.backward()
    except RuntimeError:
        return "raised"
    return [tensor.grad for tensor in leaves]


@every_kind
@pytest.mark.parametrize("weight_first", [True, False])
def test_swap_with_a_plain_average_loses_neither(same_as_eager, make, weight_first):
    def swap(first, second):
        first.data, second.data = second.data, first.data

    def case(compile):
        pair, run, seen = [make(torch.randn(3)), torch.randn(3)][:: 1 if weight_first else -1], compile(swap), []
        for _ in range(3):
            run(*pair)
            seen += [tensor.detach().clone() for tensor in pair]
        return seen

    same_as_eager(case, graphs=None)


def test_swap_of_two_instances_is_one_graph(same_result):
    def swap(first, second):
        first.data, second.data = second.data, first.data
        return first + 1

    same_result(swap, *[lambda: Weight(torch.randn(3), False)] * 2, calls=3)


def binarise_and_restore(x, w):
    real = w.data
    w.data = real.sign()
    y = (x * w).sum()
    w.data = real
    return y


def decay_after_use(x, w):
    y = (x * w).sum()
    w.data = w.data * 0.5
    return y


def decay_in_place_after_use(x, w):
    y = (x * w).sum()
    w.data.mul_(0.5)
    return y


def double_before_use(x, w):
    w.data = w.data * 2
    return (x * w).sum()


def double_in_place_before_use(x, w):
    w.data.mul_(2)
    return (x * w).sum()


PROGRAMS = [
    binarise_and_restore,
    decay_after_use,
    decay_in_place_after_use,
    double_before_use,
    double_in_place_before_use,
]


@every_kind
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("program", PROGRAMS)
def test_backward_reads_the_data_that_the_weight_has_by_then(same_as_eager, make, program, backend):
    def case(compile):
        x, w, run = leaf(), make(torch.randn(3)), compile(program)
        return outcome_of_backward(run(x, w) + run(x, w), x, w), w

    same_as_eager(case, graphs=None, backend=backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("program", [double_before_use, double_in_place_before_use])
def test_change_before_the_use_is_one_graph_on_demand(same_as_eager, program, backend):
    def case(compile):
        x, w, run = leaf(), Weight(torch.randn(3)), compile(program)
        return [outcome_of_backward(run(x, w), x, w) for _ in range(2)]

    same_as_eager(case, backend=backend)


@pytest.mark.parametrize("program", [binarise_and_restore, decay_after_use, decay_in_place_after_use])
def test_change_after_the_use_is_refused_under_fullgraph(program):
    with pytest.raises(torch._dynamo.exc.Unsupported, match="data-after-use"):
        Compiler()(program)(leaf(), Weight(torch.randn(3)))


def test_change_after_a_use_that_saves_nothing_is_one_graph(same_as_eager):
    def program(x, w):
        y = (x + w).sum()
        w.data = w.data * 0.5
        return y

    def case(compile):
        x, w = leaf(), Weight(torch.randn(3))
        return outcome_of_backward(compile(program)(x, w), x, w), w

    same_as_eager(case)


@pytest.mark.parametrize("change", [lambda w: w.detach().add_(1), lambda w: setattr(w, "data", torch.ones(3))])
def test_one_graph_refuses_backward_once_the_assigned_weight_has_changed_again(change):
    w = Weight(torch.randn(3))
    loss = Compiler()(double_before_use)(leaf(), w)
    change(w)
    with pytest.raises(RuntimeError, match="dynamo_subclass_fix: .*between the forward and the backward pass"):
        loss.backward()


@every_kind
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("change", [lambda w: w.detach().add_(1), lambda w: setattr(w, "data", torch.ones(3))])
def test_change_between_the_passes_has_eagers_effect(same_as_eager, make, change, backend):
    def case(compile):
        x, w = leaf(), make(torch.randn(3))
        loss = compile(lambda x: (x * w).sum())(x)
        change(w)
        return outcome_of_backward(loss, x)

    same_as_eager(case, backend=backend)


@every_kind
def test_write_through_data_leaves_a_pending_backward_pass_valid(same_as_eager, make):
    def case(compile):
        x, w = leaf(), make(torch.randn(3))
        loss, version = F.mse_loss(x, w), w._version
        compile(lambda: w.data.mul_(2) * 1)()
        return outcome_of_backward(loss, x), w._version - version

    same_as_eager(case)


def test_direct_write_still_invalidates_a_pending_backward_pass(same_as_eager):
    def update(w):
        with torch.no_grad():
            w[0] = w.data.mul_(2)[1]

    def case(compile):
        x, w = leaf(), Weight(torch.randn(3))
        loss = (x * w).sum()
        compile(update)(w)
        return outcome_of_backward(loss, x)

    same_as_eager(case)


@every_kind
def test_view_of_a_weight_whose_data_was_transposed_keeps_its_history(same_as_eager, make):
    def program(w):
        w.data = w.data.t()
        return w.T

    def case(compile):
        w = make(torch.randn(3, 3))
        (compile(program)(w) * torch.arange(3.0)).mean().backward()
        return w, w.grad

    same_as_eager(case, graphs=None)


@every_kind
def test_item_of_a_leaf_that_requires_grad_cannot_be_assigned(make):
    def program(w):
        w[0] = 2

    w = make(torch.zeros(3))
    with pytest.raises(RuntimeError, match="leaf Variable that requires grad"):
        Compiler(fullgraph=False)(program)(w)
    assert w.tolist() == [0, 0, 0]


def test_view_of_newly_assigned_data_passes_its_gradient_to_the_object(same_as_eager):
    def program(w):
        w.data = w.detach() * 2
        return w[None][0]

    def case(compile):
        w = Weight(torch.randn(3, 3))
        compile(program)(w).sum().backward()
        return w, w.grad

    same_as_eager(case, graphs=None)
