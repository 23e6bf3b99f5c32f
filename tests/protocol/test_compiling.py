import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from wrapper_classes import Cooked, Doubled, Int8, Recipe, Rounding, doubled, int8

from dynamo_subclass_fix import TraceableTensor
from harness import Compiler, assert_same

pytestmark = pytest.mark.usefixtures("patches_on_and_off")
X = torch.linspace(-1, 1, 8).view(2, 4)


class Repeated(TraceableTensor):
    """Its shape is no inner tensor's."""

    pattern: torch.Tensor
    times: int = 2

    def dense(self):
        return self.pattern.repeat(1, self.times)


Repeated.apply_to_inner(torch.ops.aten.neg)


def test_metadata_is_guarded_and_values_are_not():
    compiler = Compiler()
    linear = compiler(lambda w: F.linear(X, w))
    weights = [int8(), int8(), int8(gain=3), int8(zero_point=torch.ones(3, 1)), int8(gain=3), int8()]
    for weight in weights:
        assert_close(linear(weight), F.linear(X, weight.dense()))
    assert len(compiler.graphs) == 3


def test_nested_and_structured_metadata_is_guarded():
    run = Compiler()(lambda w: w + 1)
    for bits in (2, 4):
        weight = Doubled(Cooked(X, Recipe(bits, Rounding.DOWN)))
        assert_close(run(weight), X * bits * 2 + 1)


def test_a_module_sees_its_weight_change():
    layer = nn.Linear(4, 3, bias=False)
    layer.weight = nn.Parameter(int8(), requires_grad=False)
    run = Compiler()(lambda x: layer(x))
    run(X)
    layer.load_state_dict({"weight": int8()})
    assert_close(run(X), F.linear(X, layer.weight.dense()))


def test_construction_inside_the_graph():
    def program(x):
        weight = Int8((x * 8).to(torch.int8), x.amax(1, keepdim=True), gain=x.shape[0])
        return weight, F.linear(x, weight) + weight.gain + weight.scale

    for dynamic in (False, True):
        assert_same(Compiler()(program, dynamic=dynamic)(X), program(X))


def test_fields_and_methods_inside_the_graph():
    def program(w):
        return w.dense() + w.scale * w.gain, w.to(torch.float64), w.clone(), w.replace(gain=7)

    weight = int8(gain=2)
    assert_same(Compiler()(program)(weight), program(weight))


@pytest.mark.parametrize("dynamic", [True, None])
def test_dynamic_shapes(dynamic):
    def program(w):
        return -w, w.clone(), w.sum(0)

    compiler = Compiler()
    run = compiler(program, dynamic=dynamic)
    for shape in ((3, 5), (4, 7), (6, 11)):
        weight = Repeated(torch.randn(shape))
        got, want = run(weight), program(weight)
        assert [result.shape for result in got] == [result.shape for result in want]
        assert_same(got, want)
    assert len(compiler.graphs) == (1 if dynamic else 2)


def test_a_write_in_the_graph_reaches_the_input():
    weight = doubled(2, 4)
    expected = weight.dense() + X
    Compiler()(lambda w: w.add_(X))(weight)
    assert_close(weight.dense(), expected)


def test_a_view_that_leaves_the_graph_aliases_the_input():
    weight = doubled()
    views = Compiler()(lambda w: (w.t(), w[1:], w.detach()))(weight)
    weight.fill_(3)
    assert [view.dense().unique().tolist() for view in views] == [[3]] * 3


def test_a_view_enters_the_graph():
    weight = doubled(5, 4)
    assert_close(Compiler()(lambda w: w + 1)(weight[1:].t()), weight.dense()[1:].t() + 1)


def test_a_lost_write_raises_when_compiled_too():
    with pytest.raises(Exception, match=r"Int8 has no rule for aten.add_"):
        Compiler()(lambda w: w.add_(1))(int8())


def test_around_a_graph_break():
    def program(w):
        negated = -w
        torch._dynamo.graph_break()
        return repr(negated), negated.tolist(), Doubled(negated + 1)

    weight = doubled()
    assert_same(Compiler(fullgraph=False)(program)(weight), program(weight))


@pytest.mark.inductor
def test_inductor():
    def loss(x, frozen, trained):
        return F.linear(F.linear(x, frozen), trained).sum()

    inputs = X.clone().requires_grad_(), int8(), doubled(2, 3).requires_grad_()
    got, want = (torch.autograd.grad(f(*inputs), inputs[::2]) for f in (Compiler("inductor")(loss), loss))
    assert_close(got, want)


def test_result_with_a_fixed_size_and_a_dynamic_stride():
    class Boxed(TraceableTensor):
        content: torch.Tensor

        def dense(self):
            return self.content

    def program(x):
        return Boxed((x + 1)[:, :2])

    x = torch.randn(3, 5)
    torch._dynamo.mark_dynamic(x, 1)
    result = Compiler()(program)(x)
    assert_same(result, program(x))
    assert all(type(step) is int for step in result.stride())
