import pytest
import torch
from native.arithmetic import add_into, differentiable_scale, raw_add_into, raw_scale, same_shape, scale
from torch.utils.checkpoint import checkpoint

from dynamo_subclass_fix import opaque
from harness import Compiler, assert_same

pytestmark = pytest.mark.usefixtures("patches_off")


class Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return scale(x, 3.0)

    @staticmethod
    def backward(ctx, grad):
        return scale(grad.contiguous(), 3.0)


def gradients(program, *shapes):
    torch.manual_seed(1)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    result = program(*inputs)
    return result, torch.autograd.grad(result.square().sum(), inputs)


@pytest.fixture
def trains_like(backend):
    """Both the eager and the compiled program must match one that is written with torch's operators."""

    def check(program, reference, *shapes, **settings):
        compiler, expected = Compiler(backend), gradients(reference, *shapes)
        assert_same(gradients(program, *shapes), expected)
        assert_same(gradients(compiler(program, **settings), *shapes), expected)
        assert len(compiler.graphs) == 1

    return check


@pytest.mark.parametrize("dynamic", [False, True])
def test_backward_may_use_raw_pointers(trains_like, dynamic):
    trains_like(lambda x: differentiable_scale(x.sin()).cos(), lambda x: (x.sin() * 2).cos(), (3, 4), dynamic=dynamic)


def test_backward_gets_outputs_and_serves_lists_repeats_and_broadcasting(trains_like):
    def backward(grads, outputs, terms, sign, mask):
        (grad, _), (result, _) = grads, outputs
        return [grad * result * sign for _ in terms], None

    @opaque(like=lambda terms, sign, mask: (torch.empty_like(terms[0]), torch.empty_like(mask)), backward=backward)
    def exp_of_sum(terms, sign, mask):
        return (sum(terms) * sign).exp(), ~mask

    trains_like(
        lambda a, b: exp_of_sum([a, b, a], -0.5, a > 0)[0], lambda a, b: ((a + b + a) * -0.5).exp(), (2, 3), (3,)
    )


def test_inside_an_autograd_function(trains_like):
    trains_like(lambda x: Triple.apply(x.sin()).cos(), lambda x: (x.sin() * 3).cos(), (4,))


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_checkpointing(backend, reentrant):
    def block(x):
        return differentiable_scale(x.sin(), 3.0).cos()

    def program(x):
        return checkpoint(block, x, use_reentrant=reentrant)

    for run in (program, Compiler(backend)(program)):
        x = torch.randn(4, requires_grad=True)
        run(x).sum().backward()
        assert_same(x.grad, torch.autograd.grad((x.sin() * 3).cos().sum(), x)[0])


@pytest.mark.inductor
@pytest.mark.parametrize("backend", ["inductor"], indirect=True)
def test_training_under_inductor(trains_like):
    def block(x):
        return Triple.apply(differentiable_scale(x.t().contiguous()))

    trains_like(lambda x: checkpoint(block, x, use_reentrant=False), lambda x: x.t() * 6, (3, 4))


def test_backward_beside_a_mutated_buffer(backend):
    @opaque(like=same_shape, mutates=("total",), backward=lambda grads, outputs, x, total: (grads[0] * 2, None))
    def observed(x, total):
        raw_add_into(total, x)
        return raw_scale(x)

    for run in (observed, Compiler(backend)(lambda x, total: observed(x, total))):
        x, total = torch.randn(3, requires_grad=True), torch.ones(3)
        run(x, total).sum().backward()
        assert_same((x.grad, total), (torch.full((3,), 2.0), x.detach() + 1))


def test_no_backward_is_needed_where_no_gradient_could_flow(same_as_eager):
    position = opaque(lambda x: x.argmax(), like=lambda x: x.new_empty((), dtype=torch.int64))

    def program(x):
        with torch.no_grad():
            constant = scale(x)
        return x * position(x) + scale(x.detach()) + constant

    same_as_eager(program, torch.randn(4, requires_grad=True))


def test_write_to_a_tensor_that_autograd_saved_is_an_error(backend):
    def program(x, factor):
        product = x * factor
        add_into(factor, torch.ones(2))
        return product.sum()

    for run in (program, Compiler(backend)(program)):
        with pytest.raises(Exception, match="modified by an inplace operation"):
            run(torch.ones(2, requires_grad=True), torch.ones(2)).backward()


def test_backward_sees_a_mutated_argument_as_its_own_call_left_it(backend):
    @opaque(like=same_shape, mutates="count", backward=lambda grads, outputs, x, count: (grads[0] * count, None))
    def times_count(x, count):
        raw_add_into(count, torch.ones(2))
        return x * count

    def program(x, count):
        return times_count(times_count(x, count), count).sum()

    for run in (program, Compiler(backend)(program)):
        x = torch.ones(2, requires_grad=True)
        run(x, torch.ones(2)).backward()
        assert x.grad.tolist() == [6, 6]


def test_eager_call_does_not_lose_the_gradient_of_a_submodule():
    class Outer(torch.nn.Module):
        @opaque(like=lambda self, x: torch.empty_like(x), backward=lambda grads, outputs, self, x: grads[0])
        def forward(self, x):
            return raw_scale(x * self.norm.weight)

    outer = Outer()
    outer.norm = torch.nn.LayerNorm(2)
    with pytest.raises(RuntimeError, match=r"`self\.norm\.weight` requires a gradient"):
        outer(torch.ones(2, requires_grad=True))
