"""Unless it is declared pure, a function runs as it does in eager, and may keep or share state."""

import contextlib
import gc
import types
import weakref

import numpy
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from dynamo_subclass_fix import opaque
from harness import Compiler, assert_same, needs_torch

pytestmark = needs_torch(2, 4, "compilers do not keep a call in order")
both_backends = pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.inductor)])
all_backends = pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=[pytest.mark.inductor, pytest.mark.slow])]
)


def like(x):
    return torch.empty_like(x)


def compare(case, backend="aot_eager", fullgraph=True):
    results = []
    for compile in (Compiler(backend, fullgraph), lambda program: program):
        torch.manual_seed(0)
        results.append(case(compile))
    assert_same(*results)


@both_backends
def test_calls_are_neither_dropped_merged_folded_nor_moved(backend):
    def case(compile):
        calls = []
        first = opaque(lambda x: calls.append("first") or x + len(calls), like=like)
        second = opaque(lambda x: calls.append("second") or x + len(calls), like=like)

        def program(x):
            late = second(x)
            first(x)
            return first(torch.ones(2)), first(x), first(x), late

        run, x = compile(program), torch.randn(2)
        return [run(x), run(x)], calls

    compare(case, backend)


def test_call_in_an_autograd_function_is_not_dropped():
    def case(compile):
        calls = []
        note = opaque(lambda x: calls.append(1) or x + 1, like=like)

        class Noted(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                note(x)
                return x * 2

            @staticmethod
            def backward(ctx, grad):
                return note(grad)

        x = torch.randn(2, requires_grad=True)
        compile(lambda x: Noted.apply(x).sum())(x).backward()
        return x.grad, calls

    compare(case)


def test_pure_call_whose_result_is_unused_is_dropped():
    calls = []
    function = opaque(lambda x: calls.append(1) or x + 1, like=like, pure=True)
    Compiler()(lambda x: [function(x), x * 2][1])(torch.ones(2))
    assert calls == []


@all_backends
def test_checkpoint_repeats_the_random_numbers(backend):
    mask = opaque(lambda x: (torch.rand_like(x) > 0.5).float(), like=like)

    def case(compile):
        x = torch.randn(64, requires_grad=True)
        run = compile(lambda x: checkpoint(lambda x: x * mask(x.detach()), x, use_reentrant=False))
        results = [run(x), run(x)]
        (results[0] + 2 * results[1]).sum().backward()
        return results, x.grad, torch.rand(1)

    compare(case, backend)


@both_backends
def test_result_that_the_function_keeps_is_not_overwritten(backend):
    table = torch.arange(4.0)
    lookup = opaque(lambda x: table, like=like)
    run = Compiler(backend)(lambda x: lookup(x) * x + 1)
    assert [run(torch.full((4,), 2.0)).tolist() for _ in range(2)] == [[1, 3, 5, 7]] * 2


@pytest.mark.parametrize("result", [lambda x, table: x, lambda x, table: table], ids=["argument", "kept"])
def test_write_to_a_result_that_is_not_new_is_an_error(result):
    table = torch.zeros(2)
    function = opaque(lambda x: result(x, table), like=like)
    with pytest.raises(RuntimeError, match="goes on to write to that"):
        Compiler()(lambda x: function(x).add_(1))(torch.ones(2))


def test_write_to_a_new_result_is_no_error():
    function = opaque(lambda x: torch.from_numpy(x.numpy() * 2), like=like)
    assert Compiler()(lambda x: function(x).add_(1))(torch.ones(2)).tolist() == [3, 3]


def with_local(grads, outputs, x, s):
    for_s = None
    return [grads[0][:] * s, for_s]


@pytest.mark.parametrize("backward", [lambda grads, outputs, x, s: (grads[0] * s, None), with_local])
def test_none_from_backward_stays_none(backward):
    scale = opaque(lambda x, s: x * s, like=lambda x, s: like(x), backward=backward)
    x, s = torch.ones(2, requires_grad=True), torch.full((2,), 3.0, requires_grad=True)
    Compiler()(lambda x, s: scale(x, s * 1).sum())(x, s).backward()
    assert (x.grad.tolist(), s.grad) == ([3, 3], None)


def test_none_that_could_not_be_foreseen_is_an_error():
    def backward(grads, outputs, x, s):
        return grads[0], (grads[0] if x.sum() < 0 else None)

    add = opaque(lambda x, s: x + s, like=lambda x, s: like(x), backward=backward)
    loss = Compiler()(lambda x, s: add(x, s).sum())(*(torch.ones(2, requires_grad=True) for _ in range(2)))
    with pytest.raises(RuntimeError, match="returned None for tensor argument 1"):
        loss.backward()


@pytest.mark.parametrize("is_before", [True, False])
def test_tensor_in_a_closure_that_the_graph_writes_to(is_before):
    def case(compile):
        scale = torch.ones(())
        scaled = opaque(lambda x: x * scale.item(), like=like)

        def program(x):
            if is_before:
                scale.mul_(0.5)
            result = scaled(x)
            scale.add_(1)
            return result

        run = compile(program)
        return [run(torch.ones(2)) for _ in range(2)], scale

    compare(case, fullgraph=False)


def test_setting_that_is_changed_round_the_call():
    def case(compile):
        settings = types.SimpleNamespace(gain=1.0)
        scaled = opaque(lambda x: x * settings.gain, like=like)

        def program(x):
            settings.gain = 2.0
            result = scaled(x)
            settings.gain = 1.0
            return result, scaled(x)

        return compile(program)(torch.ones(2))

    compare(case, fullgraph=False)


@pytest.mark.parametrize("is_tensor", [True, False])
def test_write_through_a_closure_that_the_graph_would_miss_is_an_error(is_tensor):
    total, seen = torch.zeros(()), []
    note = opaque(lambda x: [numpy.copyto(total.numpy(), 5) if is_tensor else seen.append(1), x + 1][1], like=like)
    with pytest.raises(RuntimeError, match="which the compiled code also uses"):
        Compiler()(lambda x: note(x) * total * len(seen))(torch.ones(2))


def test_undeclared_mutation_is_found_at_any_call():
    repair = opaque(lambda x: torch.from_numpy(numpy.nan_to_num(x.numpy(), copy=False)) * 1, like=like)
    run = Compiler()(lambda x: repair(x) + x)
    for _ in range(9):
        run(torch.ones(2))
    with pytest.raises(RuntimeError, match="it wrote to `x`"):
        run(torch.full((2,), torch.nan))


def test_call_is_not_repeated_to_recover_output():
    calls = []
    send = opaque(lambda x: calls.append(1) or x + 1, like=like)

    def program(x, index):
        print(sent := send(x))
        return sent[index]

    with contextlib.suppress(IndexError):
        Compiler()(program)(torch.zeros(2), torch.tensor([9]))
    assert calls == [1]


def test_function_and_its_objects_are_freed():
    def use():
        class Layer(torch.nn.Module):
            @opaque(like=lambda self, x: like(x))
            def forward(self, x):
                self.workspace[:] = x.numpy()
                return x * 2

        layer = Layer()
        layer.workspace = numpy.zeros(2)
        torch.compile(lambda x: layer(x), backend="aot_eager", fullgraph=True)(torch.ones(2))
        return [weakref.ref(each) for each in (layer.workspace, Layer.forward.__wrapped__)]

    references = use()
    torch._dynamo.reset()
    gc.collect()
    gc.collect()  # The first has ended the compiled code, which held the declaration.
    assert [reference() for reference in references] == [None, None]


def test_function_lives_until_the_backward_pass():
    def forward(x):
        double = opaque(lambda x: x * 2, like=like, backward=lambda grads, outputs, x: grads[0] * 2)
        return torch.compile(lambda x: double(x).sum(), backend="aot_eager", fullgraph=True)(x)

    loss = forward(x := torch.ones(2, requires_grad=True))
    gc.collect()
    loss.backward()
    assert x.grad.tolist() == [2, 2]


def test_write_to_the_weight_of_a_module_in_the_closure():
    def case(compile):
        layer = torch.nn.Linear(2, 2).requires_grad_(False)
        apply = opaque(lambda x: layer(x), like=like)
        return compile(lambda x: [layer.weight.mul_(2), apply(x)][1])(torch.ones(2))

    compare(case, fullgraph=False)


def test_write_to_a_tensor_whose_memory_the_function_reads_as_an_array():
    def case(compile):
        array = numpy.zeros(2, numpy.float32)
        tensor, shifted = torch.from_numpy(array), opaque(lambda x: x + array.sum(), like=like)
        return compile(lambda x: [tensor.add_(1), shifted(x)][1])(torch.ones(2))

    compare(case, fullgraph=False)


def test_state_that_the_graph_does_not_read_may_change():
    def case(compile):
        class Settings:
            def __init__(self):
                self.count = 3

        counted, other, table = Settings(), Settings(), {"calls": 0, "gain": 2}

        @opaque(like=like)
        def count(x):
            counted.count += 1
            table["calls"] += 1
            return x + 1

        return compile(lambda x: count(x) * other.count * table["gain"])(torch.ones(2)), counted.count, table

    compare(case)


def test_function_has_the_callers_grad_mode_and_may_use_autograd():
    @opaque(like=like)
    def force(x):
        position = x.detach().requires_grad_()
        return torch.autograd.grad(position.square().sum(), position)[0]

    compare(lambda compile: compile(lambda x: force(x) + 1)(torch.randn(2)))


def test_error_is_caught_by_the_program():
    @opaque(like=like)
    def refuse(x):
        raise ValueError

    def program(x):
        try:
            return refuse(x)
        except ValueError:
            return x * 0

    compare(lambda compile: compile(program)(torch.ones(2)), fullgraph=False)
