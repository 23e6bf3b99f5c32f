import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from wrapper_classes import Doubled, doubled

from dynamo_subclass_fix import opaque
from harness import Compiler, needs_torch

pytestmark = pytest.mark.usefixtures("patches_on_and_off")
X = torch.linspace(-1, 1, 8).view(2, 4)


class ReadsInner(Doubled):
    pass


@ReadsInner.implements(F.linear)
def linear_on_inner(x, weight, bias=None):
    return F.linear(x * 2, weight.halves, bias)


def on_inner(function):
    def rule(*args, **kwargs):
        args, kwargs = tree_map_only(ReadsInner, lambda weight: weight.halves * 2, (args, kwargs))
        return function(*args, **kwargs)

    ReadsInner.implements(function)(rule)


on_inner(F.batch_norm)
on_inner(F.scaled_dot_product_attention)


class ReadsDense(Doubled):
    pass


@ReadsDense.implements(F.linear)
def linear_on_dense(x, weight, bias=None):
    return F.linear(x, weight.dense(), bias)


def gradients(loss, *inputs):
    return torch.autograd.grad(loss(*inputs), inputs)


def eager_and_compiled(function):
    return function, Compiler()(function)


@pytest.mark.parametrize("cls", [Doubled, ReadsInner, ReadsDense])
def test_a_trainable_weight_gets_the_gradient_of_its_dense_values(cls):
    def loss(x, weight):
        return checkpoint(F.linear, x, weight, use_reentrant=False).sin().sum() + F.linear(x, weight).sum()

    x, weight = X.clone().requires_grad_(), torch.nn.Parameter(cls(torch.randn(3, 4)))
    expected = gradients(loss, x, weight.dense().detach().requires_grad_())
    for function in eager_and_compiled(loss):
        assert_close(gradients(function, x, weight), expected)


@pytest.mark.parametrize(
    ("call", "shape", "message"),
    [
        (lambda w, on: F.batch_norm(X, torch.zeros(4), torch.ones(4), w, training=on), (4,), "writes to an argument"),
        (
            lambda w, on: F.scaled_dot_product_attention(X[None, None], X[None, None], w, dropout_p=on / 2),
            (1, 1, 2, 4),
            "is random",
        ),
    ],
)
def test_a_call_is_repeated_for_its_gradient_only_if_that_changes_nothing(call, shape, message):
    weight = torch.nn.Parameter(ReadsInner(torch.randn(shape)))
    expected = gradients(lambda w: call(w, False).sum(), weight.dense().detach().requires_grad_())
    assert_close(gradients(lambda w: call(w, False).sum(), weight), expected)
    with pytest.raises(RuntimeError, match=f"ReadsInner's rule for .*{message}"):
        call(weight, True)


def test_an_opaque_function_in_an_operators_rule_needs_no_backward():
    class Native(Doubled):
        pass

    product = opaque(lambda x, halves: x @ halves * 2, like=lambda x, halves: x.new_empty(len(x), halves.shape[1]))
    Native.implements(torch.ops.aten.mm)(lambda x, weight: product(x, weight.halves))
    x, weight = X.clone().requires_grad_(), Native(torch.randn(3, 4))
    expected = gradients(lambda x: F.linear(x, weight.dense()).sin().sum(), x)
    for function in eager_and_compiled(lambda x: F.linear(x, weight).sin().sum()):
        assert_close(gradients(function, x), expected)


def test_gradient_flows_through_the_constructor_and_dense():
    def loss(x):
        wrapper = Doubled(x.sin())
        return (wrapper * X).sum() + wrapper.dense().square().sum()

    x = X.clone().requires_grad_()
    expected = gradients(lambda x: (x.sin() * 2 * X).sum() + (x.sin() * 2).square().sum(), x)
    for function in eager_and_compiled(loss):
        assert_close(gradients(function, x), expected)


def test_a_wrapper_that_leaves_the_graph_takes_a_dense_gradient():
    weight = doubled(2, 4).requires_grad_()
    negated = Compiler()(lambda w: -w)(weight)
    assert type(negated) is Doubled
    (negated * X).sum().backward()
    assert_close(weight.grad, -X)


@needs_torch(2, 6, "torch never offers to convert a gradient of another class")
def test_a_wrapped_gradient_is_made_dense():
    weight = doubled(2, 4).requires_grad_()
    Compiler()(lambda w: -w)(weight).backward(Doubled(X))
    assert_close(weight.grad, -2 * X)
