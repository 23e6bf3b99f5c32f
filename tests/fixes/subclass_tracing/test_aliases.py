"""The graph works on plain aliases, but whoever meets or keeps an input must get the object."""

import itertools
import types

import pytest
import torch
import torch.nn.functional as F
from subclass_zoo import Bare, Shifting, Weight, of
from torch.multiprocessing.reductions import StorageWeakRef

from harness import Compiler

_numbers = itertools.count()


class Inert(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


def custom_op(kernel):
    operator = torch.library.custom_op(
        f"aliases::op{next(_numbers)}", kernel, mutates_args=(), schema="(Tensor w) -> Tensor"
    )
    operator.register_fake(lambda w: torch.empty(w.shape))
    return operator


def library_op(kernel):
    name = f"op{next(_numbers)}"
    torch.library.define(f"aliases::{name}", "(Tensor w) -> Tensor")
    torch.library.impl(f"aliases::{name}", "CPU", kernel)
    torch.library.register_fake(f"aliases::{name}", lambda w: torch.empty(w.shape))
    return getattr(torch.ops.aliases, name)


def reads_the_object(w):
    return torch.Tensor.as_subclass(w, torch.Tensor).detach() * getattr(w, "gain", 1.0) + len(w.__class__.__name__)


@pytest.mark.parametrize("define", [custom_op, library_op])
@pytest.mark.parametrize("cls", [Bare, Inert, Shifting, Weight])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_custom_operator_gets_its_input_itself_in_one_graph(same_as_eager, define, cls, requires_grad):
    operator = define(reads_the_object)

    def case(compile):
        x, w = torch.randn(3, 3, requires_grad=requires_grad), of(cls, gain=3.0)()
        run = compile(lambda x: (operator(w) * x * w).sum())
        losses = [run(x) for _ in range(2)]
        return losses, requires_grad and torch.autograd.grad(losses, x)

    same_as_eager(case)


@pytest.mark.parametrize("define", [custom_op, library_op])
@pytest.mark.parametrize("prepare", [lambda w: w, lambda w: (w + 1).as_subclass(Inert)], ids=["changed", "made"])
def test_custom_operator_sees_what_the_compiled_code_did_to_the_object(same_result, define, prepare):
    operator = define(reads_the_object)

    def program(w):
        w = prepare(w)
        w.gain = 5.0
        return operator(w) + 1

    same_result(program, of(Inert, gain=3.0), graphs=None)


def test_custom_operator_that_asks_for_the_exact_class_gets_it(same_result):
    operator = custom_op(lambda w: torch.full(w.shape, float(type(w) is Inert)))
    same_result(lambda w: operator(w) + 1, of(Inert), graphs=None)


def test_custom_operator_that_reads_only_values_takes_any_instance_in_one_graph(same_result):
    operator = custom_op(lambda w: w.sin())

    def program(w):
        result = w + 1
        result.gain = 2.0
        return operator(result)

    same_result(program, of(Bare))


@pytest.mark.parametrize("cls", [Bare, Inert, Shifting, Weight])
def test_offloading_after_forward_frees_the_memory(same_as_eager, cls):
    def case(compile):
        x, w = torch.randn(3, requires_grad=True), torch.Tensor._make_subclass(cls, torch.randn(3), True)
        run, seen = compile(lambda x: (x * w).sum()), []
        for _ in range(2):
            w.data = w.data.clone()
            loss, memory, offloaded = run(x), StorageWeakRef(w.untyped_storage()), w.data.clone()
            w.data = torch.empty(0)
            seen.append(memory.expired())
            w.data = offloaded
            loss.backward()
        return seen, x.grad, w.grad

    same_as_eager(case)


class OwnTranspose(torch.nn.Parameter):
    def t(self):
        return super().t() * 2


@pytest.mark.parametrize("cls", [Bare, Inert, Shifting, Weight, OwnTranspose])
def test_saved_tensor_hooks_get_the_weight_itself(same_as_eager, cls):
    def case(compile):
        x, w, seen = torch.randn(3, 3, requires_grad=True), of(cls)(), []
        run = compile(lambda x: (x * w).sum())
        run(x)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: seen.append(t is w) or t, lambda t: t):
            loss = run(x)
        loss.backward()
        return sorted(seen), x.grad

    same_as_eager(case)


@pytest.mark.parametrize("cls", [Bare, Inert, Weight])
def test_operator_that_writes_to_an_instance_sees_its_attributes(same_result, cls):
    def kernel(w):
        w.as_subclass(torch.Tensor).mul_(getattr(w, "gain", 1.0))

    name, schema = f"aliases::op{next(_numbers)}", "(Tensor(a!) w) -> ()"
    operator = torch.library.custom_op(name, kernel, mutates_args=["w"], schema=schema)

    def program(w):
        operator(w)
        return w.sum()

    same_result(program, of(cls, gain=3.0), graphs=None)


@pytest.mark.parametrize("cls", [Bare, Inert, Weight])
def test_operator_sees_the_attributes_of_an_input_that_the_graph_has_written_to(same_result, cls):
    operator = custom_op(reads_the_object)

    def program(w):
        w.add_(1)
        return operator(w)

    same_result(program, of(cls, gain=3.0), graphs=None)


@pytest.mark.parametrize("cls", [Bare, Shifting, Weight])
def test_backward_keeps_the_old_data_of_a_weight_that_eager_saves_as_a_view(same_as_eager, cls):
    def case(compile):
        x, w = torch.randn(2, 3, requires_grad=True), torch.Tensor._make_subclass(cls, torch.randn(3, 3), True)
        loss = compile(lambda x: (x @ w.t()).sum())(x)
        w.data = torch.ones(3, 3)
        loss.backward()
        return x.grad, w.grad

    same_as_eager(case, backend="aot_eager_decomp_partition")


@pytest.mark.parametrize("change", [lambda w: w.detach().add_(1), lambda w: setattr(w, "data", torch.ones(3))])
def test_backward_that_has_only_what_came_of_a_weight_refuses_a_change_to_it(change):
    x, w = torch.randn(3, requires_grad=True), Weight(torch.randn(3))
    loss = Compiler("aot_eager_decomp_partition")(lambda x: (x * w.sin()).sum())(x)
    change(w)
    try:
        loss.backward()
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
    else:
        torch.testing.assert_close(w.grad, x.detach() * w.detach().cos())


@pytest.mark.parametrize("cls", [Bare, Shifting, Weight])
def test_inputs_that_share_memory_without_a_common_base(same_as_eager, cls):
    def program(w, x):
        w.add_(1)
        return x * 2

    def case(compile):
        x = torch.randn(3)
        w = torch.Tensor._make_subclass(cls, x)
        return compile(program)(w, x), w, x

    same_as_eager(case)


def test_idle_dropout_returns_its_argument(same_result):
    def program(w, x):
        return F.dropout(w, training=False) is w, F.dropout(x, 0.0) is x, w + x

    same_result(program, of(Inert), lambda: torch.randn(3, 3))


def counting(w):
    w.calls += 1
    return w.detach() * 2


def with_scale_doubled(operator, w):
    w.scale.mul_(2)
    return operator(w)


def with_nested_gain(operator, w):
    w.state.gain = 5
    return operator(w)


@pytest.mark.parametrize(
    ("kernel", "program"),
    [
        (lambda w: w.detach() * w.scale, with_scale_doubled),
        (lambda w: w.detach() * w.state.gain, with_nested_gain),
        (counting, lambda operator, w: operator(w) * w.calls),
    ],
    ids=["tensor", "nested", "operator writes"],
)
def test_operator_and_graph_see_each_others_work_on_what_an_instance_holds(same_result, kernel, program):
    operator = custom_op(kernel)
    make = of(Inert, scale=lambda: torch.ones(3), state=lambda: types.SimpleNamespace(gain=1), calls=0)
    same_result(lambda w: program(operator, w), make, graphs=None, calls=2)


def test_operators_backward_sees_the_attributes(same_as_eager):
    operator = custom_op(lambda w: w.detach() * 2)
    operator.register_autograd(
        lambda ctx, grad: grad * ctx.factor,
        setup_context=lambda ctx, inputs, output: setattr(ctx, "factor", getattr(inputs[0], "gain", 1)),
    )

    def case(compile):
        w = of(Inert, gain=3.0)().requires_grad_()
        compile(lambda w: operator(w).sum())(w).backward()
        return w.grad

    same_as_eager(case, graphs=None)
