"""State that a backward, a kernel or autocast finds by another way than an attribute of its argument."""

import collections

import pytest
import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from harness import Compiler


class Weight(nn.Parameter):
    pass


@pytest.mark.parametrize(
    ("name", "read", "change"),
    [
        ("__dict__", lambda w: vars(w)["scale"], lambda w: setattr(w, "scale", 4.0)),
        ("__dict__", lambda w: w.__dict__.get("shift", 1.0), lambda w: setattr(w, "shift", 4.0)),
        ("history", lambda w: max(w.history), lambda w: w.history.append(9.0)),
        ("requires_grad", lambda w: 2.0 if w.requires_grad else 1.0, lambda w: w.requires_grad_()),
    ],
)
def test_what_a_backward_reads_must_stay(name, read, change):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(w)
            return x * w

        @staticmethod
        def backward(ctx, grad):
            (w,) = ctx.saved_tensors
            return grad * w * read(w), None

    x, w = torch.randn(3, requires_grad=True), Weight(torch.randn(3), False)
    w.scale, w.history = 2.0, collections.deque([1.0])
    run = Compiler()(lambda x: Product.apply(x, w).sum())
    run(x).backward()
    loss = run(x)
    change(w)
    with pytest.raises(RuntimeError, match=f"`{name}` of a Weight changed between"):
        loss.backward()


def operator(name, kernel):
    schema = "(Tensor x, Tensor w) -> Tensor"
    defined = torch.library.custom_op(f"outside_state::{name}", kernel, mutates_args=(), schema=schema)
    defined.register_fake(lambda x, w: torch.empty_like(x))
    return defined


def test_kernel_sees_a_class_attribute_that_the_compiled_code_has_set(same_as_eager):
    class Switched(nn.Parameter):
        enabled = True

    product = operator("switched", lambda x, w: x * w if w.enabled else x.clone())

    def program(x, w):
        Switched.enabled = False
        without = product(x, w)
        Switched.enabled = True
        return product(x, w) - without

    same_as_eager(lambda compile: compile(program)(torch.randn(3), Switched(torch.randn(3), False)), graphs=None)


@pytest.mark.parametrize("kind", [dict, WeakIdKeyDictionary, id])
def test_kernel_finds_a_written_weight_in_a_table(same_as_eager, kind):
    def case(compile):
        w = Weight(torch.randn(3), False)
        scales = {id(w): 5.0} if kind is id else kind({w: 5.0})
        by_key, by_id = lambda x, w: x * w * scales.get(w, 1.0), lambda x, w: x * w * scales.get(id(w), 1.0)
        product = operator(f"table_{kind.__name__}", by_id if kind is id else by_key)
        return compile(lambda x: product(x, w.mul_(0.5)))(torch.randn(3))

    same_as_eager(case, graphs=None)


@pytest.mark.filterwarnings("ignore:dynamo_subclass_fix")
def test_autocast_keeps_its_first_cast_of_a_weight(same_as_eager):
    def program(x, w):
        with torch.autocast("cpu"):
            first = x @ w
            w.data.mul_(2)
            return first.detach(), (x @ w).detach()

    same_as_eager(lambda compile: compile(program)(torch.randn(3, 3), Weight(torch.randn(3, 3))), graphs=None)


def test_result_of_a_function_keeps_the_old_data_of_an_integer_weight(same_as_eager):
    class Shift(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, codes):
            return x + codes.float()

        @staticmethod
        def backward(ctx, gradient):
            return gradient, None

    def case(compile):
        x, codes = torch.randn(3, requires_grad=True), Weight(torch.arange(3, dtype=torch.int8), requires_grad=False)
        loss = compile(lambda x: Shift.apply(x, codes).sin() * x)(x).sum()
        codes.data.add_(1)
        loss.backward()
        return x.grad

    same_as_eager(case)
