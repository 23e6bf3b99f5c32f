"""An argument is looked at while tracing, wherever Dynamo found it."""

import torch

from dynamo_subclass_fix import opaque
from harness import Compiler, assert_same

double = opaque(lambda x: x * 2, like=torch.empty_like)


def test_tensor_may_come_from_an_iterator():
    def program(rows):
        return [double(row) for row in rows]

    rows = torch.ones(2), torch.arange(3.0)
    assert_same(Compiler()(program)(iter(rows)), program(iter(rows)))


def test_tensor_may_be_a_result_that_is_assumed_constant():
    @torch._dynamo.assume_constant_result
    def table():
        return torch.arange(3.0)

    def program(x):
        return double(table()) + x

    assert_same(Compiler()(program)(torch.ones(3)), program(torch.ones(3)))
