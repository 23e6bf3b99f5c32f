"""The graph works on plain aliases, but whoever meets or keeps an input must get the object."""

import itertools

import pytest
import torch
from subclass_zoo import Bare, Shifting, Weight, of
from torch.multiprocessing.reductions import StorageWeakRef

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
