"""A write counts as one however the program spells it."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from harness import Compiler

pytestmark = pytest.mark.filterwarnings("ignore:dynamo_subclass_fix")


class Weight(nn.Parameter):
    pass


@torch.library.custom_op("spelled_writes::accumulate", mutates_args=("total",))
def accumulate(x: torch.Tensor, total: torch.Tensor) -> None:
    total.add_(x)


WRITES = {
    "method": lambda target, x: target.add_(x),
    "out": lambda target, x: torch.add(x, target, out=target),
    "two outs": lambda target, x: torch.sort(target + x, out=(target, torch.empty(3, dtype=torch.long))),
    "overload with out": lambda target, x: torch.ops.aten.add.out(x, target, out=target),
    "last of a list": lambda target, x: torch._foreach_add_([x * 1, target], [x, x]),
    "second operand": lambda target, x: accumulate(x, target),
    "flag by position": lambda target, x: F.leaky_relu(target, 0.5, True),
    "batch norm": lambda target, x: F.batch_norm(torch.stack([x, x * 3]), target, torch.ones(3), training=True),
    "instance norm": lambda target, x: F.instance_norm(torch.stack([x, x * 3], 1)[None], target, torch.ones(3)),
    "largest norm": lambda target, x: F.embedding(torch.tensor([0]), target[None], max_norm=0.1),
}
each_write = pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)


def negative():
    return -1 - torch.rand(3)


def after_a_checkpoint(write):
    def case(compile):
        w, target, x = Weight(torch.randn(3)), negative(), torch.randn(3, requires_grad=True)

        def program(x):
            result = checkpoint(lambda x: (x * w + target).sin(), x, use_reentrant=False)
            write(target, x.detach())
            return result

        compile(program)(x).sum().backward()
        return target, x.grad

    return case


@each_write
def test_checkpoint_recomputes_with_what_was_written_after_it(same_as_eager, write):
    same_as_eager(after_a_checkpoint(write), graphs=None)


@each_write
def test_whole_graph_refuses_a_write_after_a_checkpoint(write):
    with pytest.raises(Exception, match="a tensor that a checkpoint has used is written afterwards"):
        after_a_checkpoint(write)(Compiler())


def test_function_writes_after_a_checkpoint(same_as_eager):
    class Count(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, total):
            total.add_(1)
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2, None

    scale = torch.ones(3, requires_grad=True)
    same_as_eager(after_a_checkpoint(lambda target, x: Count.apply(scale * x, target)), graphs=None)


@each_write
def test_checkpoint_writes_twice(same_as_eager, write):
    def case(compile):
        w, target, x = Weight(torch.randn(3)), negative(), torch.randn(3, requires_grad=True)

        def body(x):
            write(target, x.detach())
            return (x * w).sin()

        compile(lambda x: checkpoint(body, x, use_reentrant=False))(x).sum().backward()
        return target, x.grad

    same_as_eager(case, graphs=None)


@each_write
def test_target_comes_to_overlap_a_weight(same_as_eager, write):
    def case(compile):
        w, x = Weight(negative(), requires_grad=False), torch.randn(3)

        def program(x, target):
            write(target, x)
            return x * w

        run = compile(program)
        return run(x, negative()), run(x, w.data), w

    same_as_eager(case, graphs=None)


@each_write
def test_version_moves_as_in_eager(same_as_eager, write):
    def case(compile):
        w = Weight(negative(), requires_grad=False)

        def program(x):
            write(w, x)
            return x * w

        return compile(program)(torch.randn(3)), w, w._version > 0

    same_as_eager(case, graphs=None)


def test_whole_graph_writes_to_a_weight_beside_a_view_of_its_data(same_as_eager):
    def case(compile):
        w = Weight(negative(), requires_grad=False)
        return compile(lambda view: w.add_(1) * view)(w.data[:]), w

    same_as_eager(case, graphs=0)


def test_whole_graph_refuses_a_write_to_an_expanded_tensor():
    with pytest.raises(Exception, match="overlaps itself"):
        Compiler()(lambda w, x: (w * 1).expand(2, 3).add_(x))(Weight(negative(), False), torch.randn(2, 3))
