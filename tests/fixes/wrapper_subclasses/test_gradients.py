"""Backward takes whatever gradient eager takes, or says why it cannot."""

import pytest
import torch
import torch.nn.functional as F
from subclass_zoo import plain
from wrapper_zoo import Boxed, boxed

from dynamo_subclass_fix import TraceableTensor
from harness import Compiler

GRADIENTS = {"plain": plain, "other metadata": lambda: boxed("partial"), "as guessed": lambda: boxed("rows")}


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=[pytest.mark.inductor, pytest.mark.slow])]
)
@pytest.mark.parametrize("gradient", GRADIENTS.values(), ids=GRADIENTS)
def test_gradient_of_any_class(same_as_eager, gradient, backend):
    def case(compile):
        x, bias, seen = boxed("rows", requires_grad=True), plain().requires_grad_(), []
        bias.register_hook(lambda grad: seen.append(type(grad).__name__))
        run = compile(lambda x, bias: x.tanh() * bias)
        for _ in range(2):
            run(x * 2, bias).backward(gradient())
        return x.grad, bias.grad, seen

    same_as_eager(case, backend=backend)


def test_result_that_the_loss_does_not_use(same_as_eager):
    def case(compile):
        x = boxed(requires_grad=True)
        compile(lambda x: (x.sigmoid(), x.square()))(x)[0].sum().backward()
        return x.grad

    same_as_eager(case)


def test_distributed_result_that_the_loss_does_not_use(same_as_eager):
    from torch.distributed._tensor import DeviceMesh, Shard, distribute_tensor

    def case(compile):
        x = distribute_tensor(plain(), mesh, [Shard(0)]).requires_grad_()
        compile(lambda x: (x.sigmoid(), x * x))(x)[0].to_local().sum().backward()
        return x.grad.to_local()

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        mesh = DeviceMesh("cpu", [0])
        same_as_eager(case)
    finally:
        torch.distributed.destroy_process_group()


def test_buffer_is_updated_once_although_the_graph_runs_again(same_as_eager):
    def case(compile):
        x, steps = boxed(requires_grad=True), torch.zeros(())
        compile(lambda x: x * (steps.add_(1) + 1))(x).backward(plain())
        return x.grad, steps

    same_as_eager(case)


@pytest.mark.parametrize(
    ("program", "change", "reason"),
    [
        (lambda x, scale: F.dropout(x * scale), lambda scale: None, "draws random numbers"),
        (lambda x, scale: x + scale, lambda scale: scale.add_(1), "has changed since the forward pass"),
    ],
)
def test_graph_that_cannot_run_again_says_why_and_the_next_step_works(program, change, reason):
    x, scale, run = boxed(requires_grad=True), plain(), Compiler()(program)
    result = run(x, scale)
    change(scale)
    with pytest.raises(RuntimeError, match=f"dynamo_subclass_fix: .*{reason}"):
        result.backward(plain())
    assert x.grad is None
    run(x, scale).backward(plain())
    assert x.grad is not None


def test_plain_graph_that_is_given_a_wrapper_says_why():
    result = Compiler()(lambda x: x.sin())(plain().requires_grad_())
    with pytest.raises(RuntimeError, match="dynamo_subclass_fix: a gradient arrives as a Boxed"):
        result.backward(boxed())


class Boxing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + 0

    @staticmethod
    def backward(ctx, grad):
        return Boxed(grad * 1)


class Unboxing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + 0

    @staticmethod
    def backward(ctx, grad):
        return grad.inner * 5 if isinstance(grad, Boxed) else grad * 1


@pytest.mark.parametrize(
    ("outer", "graphs"), [(Boxing.apply, None), (torch.sin, 1)], ids=["wrong guess", "right guess"]
)
def test_backward_that_tests_the_class_of_its_gradient(same_as_eager, outer, graphs):
    def case(compile):
        x = plain().requires_grad_()
        compile(lambda x: outer(Unboxing.apply(x)).sum())(x).backward()
        return x.grad

    same_as_eager(case, graphs=graphs)


def test_plain_weight_whose_grad_is_a_wrapper(same_as_eager):
    def case(compile):
        w, x = torch.nn.Parameter(plain()), boxed()
        (x * w).sum().backward()
        compile(lambda x: (x * w).sum())(x).backward()
        return w.grad

    same_as_eager(case)


def test_gradient_that_is_only_passed_on_accumulates_apart(same_as_eager):
    def case(compile):
        a, b, gradient = boxed(requires_grad=True), boxed(requires_grad=True), boxed()
        run = compile(lambda a, b: a + b)
        for _ in range(2):
            run(a, b).backward(gradient)
        return a.grad, b.grad, gradient

    same_as_eager(case)


@pytest.mark.parametrize("change", [lambda t: setattr(t, "data", t + 3), lambda t: t.data.add_(3)])
def test_graph_is_not_run_again_on_data_that_has_changed(change):
    w, centre = torch.nn.Parameter(Boxed(plain())), plain()
    used, _ = Compiler()(lambda: ((w - centre).square(), w * 2))()
    change(centre)
    with pytest.raises(RuntimeError, match=r"dynamo_subclass_fix: .*an input or a setting has changed"):
        used.sum().backward()


def test_write_to_a_weight_whose_dense_values_were_saved_is_seen_or_refused():
    class Coded(TraceableTensor):
        codes: torch.Tensor

        def dense(self):
            return self.codes * 0.5

        def assign(self, values):
            self.codes.copy_(values * 2)

    w, x = Coded(torch.ones(2, 2, dtype=torch.int8)), torch.ones(1, 2, requires_grad=True)
    loss = Compiler()(torch.nn.functional.linear)(x, w).sum()
    w.data += 1
    try:
        loss.backward()
        outcome = x.grad.tolist()
    except RuntimeError as error:
        outcome = str(error).partition(":")[0]
    assert outcome in ([[3, 3]], "dynamo_subclass_fix")
