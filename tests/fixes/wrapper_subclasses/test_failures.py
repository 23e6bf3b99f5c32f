"""The compiler fails on a wrapper that works in eager."""

import gc

import pytest
import torch
from subclass_zoo import plain
from torch.fx.experimental import proxy_tensor
from wrapper_zoo import Boxed, boxed, with_factor

from dynamo_subclass_fix import watch
from harness import Compiler, assert_same


def reads_values():
    return with_factor(lambda self: float(self.inner.numpy().sum()))(plain())


def program(x):
    return (x + 1).sin() * 2


def test_operator_that_fails_on_fakes_runs_eagerly_with_one_warning():
    x = reads_values()
    with watch() as report, pytest.warns(UserWarning, match="Varied runs eagerly") as seen:
        assert_same(Compiler(fullgraph=False)(program)(x), program(x))
    assert sum("runs eagerly" in str(warning.message) for warning in seen) == 1
    assert [found.refusal for found in report.breaks] == ["compiler-fails"]


def test_fullgraph_names_the_class_the_operator_and_the_cure():
    with pytest.raises(
        torch._dynamo.exc.Unsupported, match=r"(?s)`aten.sin.default` fails on a Varied.*compiler.disable"
    ):
        Compiler()(program)(reads_values())


def test_failure_in_the_backward_pass_alone_leaves_the_gradient_right(same_as_eager):
    def case(compile):
        x = reads_values().requires_grad_()
        compile(lambda x: x.cos().sum())(x).backward()
        return x.grad

    same_as_eager(case, graphs=None)


def test_own_error_arrives_as_in_eager_after_the_earlier_effects():
    def refuse(self):
        raise KeyError("no factor")

    def failing(x, log):
        log.append(x + 1)
        return x.sin()

    log = []
    with pytest.raises(KeyError, match="no factor"):
        Compiler(fullgraph=False)(failing)(with_factor(refuse)(plain()), log)
    assert len(log) == 1


def test_input_may_gain_a_dimension_in_place(same_result):
    same_result(lambda x: x.unsqueeze_(0) + 1, boxed, graphs=None)


def test_compiled_autograd_loses_no_gradient(same_as_eager):
    def case(compile):
        w = torch.nn.Parameter(Boxed(plain()))
        with torch._dynamo.config.patch(compiled_autograd=True):
            run = compile(lambda x: (x @ w).square().sum().backward())
            run(plain()), run(torch.randn(5, 3))
        return w.grad

    same_as_eager(case, graphs=None)


def test_handler_of_a_class_without_the_protocol_is_not_compiled(same_as_eager):
    def case(compile):
        calls = []

        class Noting(torch.Tensor):
            __torch_function__ = torch._C._disabled_torch_function_impl

            @classmethod
            def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
                calls.extend([str(func)] if func is torch.ops.aten.sin.default else [])
                with torch._C._DisableTorchDispatch():
                    return func(*args, **(kwargs or {}))

        return compile(lambda x: x.sin())(torch.Tensor._make_subclass(Noting, plain())), calls

    same_as_eager(case, graphs=None)


def test_collection_of_garbage_while_compiling_leaves_no_fake_in_a_result(same_result, monkeypatch):
    track = proxy_tensor.track_tensor

    def littering(tensor, *args, **kwargs):
        gc.collect()
        cycle = [tensor]
        cycle.append(cycle)
        track(tensor, *args, **kwargs)

    monkeypatch.setattr(proxy_tensor, "track_tensor", littering)
    same_result(lambda x: (-x, x * 2, x + 1), boxed)
