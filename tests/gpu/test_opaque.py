import pytest
import torch

from dynamo_subclass_fix import opaque

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.jit
def multiply_kernel(left, right, target, count, block: tl.constexpr):
    places = tl.program_id(0) * block + tl.arange(0, block)
    inside = places < count
    tl.store(target + places, tl.load(left + places, inside) * tl.load(right + places, inside), inside)


def multiply(left, right):
    product = left.new_empty(left.shape)
    multiply_kernel[(triton.cdiv(left.numel(), 64),)](left.contiguous(), right.contiguous(), product, left.numel(), 64)
    return product


def like_first(first, *rest):
    return first.new_empty(first.shape)


def random():
    return torch.randn(5, 30, device="cuda")


@pytest.mark.parametrize("capturable", [False, True])
def test_triton_kernel_with_a_gradient(same_as_eager, capturable, replays, captures):
    @opaque(like=like_first, backward=lambda grads, outputs, x: multiply(grads[0], x * 2), capturable=capturable)
    def square(x):
        return multiply(x, x)

    def case(compile):
        compiled = compile(lambda x: square(x.sin()).cos())

        def step():
            x = random().requires_grad_()
            result = compiled(x)
            return result, torch.autograd.grad(result.sum(), x)

        return step

    same_as_eager(case)
    assert replays or not (capturable and captures)


def test_function_may_wait_for_the_gpu(same_as_eager):
    @opaque(like=like_first)
    def shift_by_count(x):
        return x + len(x[x > 0])

    def case(compile):
        compiled = compile(lambda x: shift_by_count(x.sin()) * 2)
        return lambda: compiled(random())

    same_as_eager(case)


@pytest.mark.parametrize("writes", [False, True])
def test_python_runs_at_every_call(same_as_eager, writes):
    calls = []

    @opaque(like=like_first, mutates="x" if writes else ())
    def add_call_number(x):
        calls.append(None)
        return x.add_(len(calls)) * 2 if writes else x + len(calls)

    def case(compile):
        calls.clear()
        compiled = compile(lambda x: add_call_number(x.sin()) * 2)
        return lambda: compiled(random())

    same_as_eager(case)


def test_backward_runs_at_every_call(same_as_eager):
    @opaque(like=like_first, backward=lambda grads, outputs, x: grads[0] * x.max().item())
    def copy(x):
        return x.clone()

    def case(compile):
        compiled = compile(lambda x: copy(x * 2).sin().sum())

        def step():
            x = random().requires_grad_()
            return torch.autograd.grad(compiled(x), x)

        return step

    same_as_eager(case)


def test_undeclared_mutation_is_found(settings):
    @opaque(like=like_first, capturable=True)
    def careless(x):
        return x.zero_() + 1

    with pytest.raises(RuntimeError, match="it wrote to `x`"):
        torch.compile(lambda x: careless(x + 1), fullgraph=True, **settings)(random())
