import numpy
import pytest
import torch
from expecttest import assert_expected_inline
from subclass_zoo import Bare, Reversed, Shifting, Weight, of, plain, weight
from torch import nn

from harness import Compiler


class Measured(torch.Tensor):
    def __new__(cls, data, unit="m"):
        return super().__new__(cls, data)

    def __init__(self, data, unit="m"):
        super().__init__()
        self.unit = unit

    @classmethod
    def zeros(cls, size):
        return torch.zeros(size).as_subclass(cls)


def reassigned(x):
    y = x.as_subclass(torch.Tensor) + 1
    y.__class__ = Shifting
    return y


ROUTES = {
    "as_subclass": lambda x: x.as_subclass(Shifting),
    "as_subclass by keyword": lambda x: x.as_subclass(cls=Shifting),
    "as_subclass unbound": lambda x: torch.Tensor.as_subclass(x, Shifting),
    "as_subclass to its own class": lambda x: x.as_subclass(type(x)),
    "back to Tensor": lambda x: x.as_subclass(torch.Tensor),
    "_make_subclass": lambda x: torch.Tensor._make_subclass(Shifting, x),
    "_make_subclass through the class": lambda x: Shifting._make_subclass(Shifting, x, False),
    "the class": lambda x: Shifting(x),
    "the class with a list": lambda x: Shifting([1.0, 2.0]) + x.as_subclass(torch.Tensor).sum(),
    "__new__ and __init__": lambda x: Measured(x, unit="s"),
    "__new__ alone": lambda x: torch.Tensor.__new__(Measured, x),
    "a class method": lambda x: Measured.zeros(3) + x.as_subclass(torch.Tensor),
    "Tensor()": lambda x: torch.Tensor(x.as_subclass(Bare)),
    "a parameter subclass": lambda x: Weight(x.as_subclass(torch.Tensor), False, scale=2),
    "Parameter() of an instance": lambda x: nn.Parameter(x.as_subclass(Bare), requires_grad=False),
    "__class__": reassigned,
}


@pytest.mark.parametrize("make", [plain, of(Bare, note=1)], ids=["plain", "instance"])
@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_conversion_in_the_graph(same_result, route, make):
    def program(x):
        made = route(x)
        return made, made.cos(), isinstance(made, nn.Parameter)

    same_result(program, make)


def test_converted_tensor_shares_storage_and_history(same_as_eager):
    def program(x, p):
        view = p.as_subclass(Bare)
        view.add_(1)
        return (x * 2).as_subclass(Bare), torch.Tensor._make_subclass(Bare, x), view

    def case(compile):
        leaf, p = torch.randn(3, requires_grad=True), plain()
        attached, detached, view = compile(program)(leaf, p)
        attached.sum().backward()
        return attached, detached, leaf.grad, p, view.data_ptr() == p.data_ptr()

    same_as_eager(case)


def test_view_made_without_grad_passes_no_gradient(same_as_eager):
    def program(w):
        with torch.no_grad():
            view = w.as_subclass(Bare)
        return view, w * 2

    def case(compile):
        w = weight()()
        view, doubled = compile(program)(w)
        (view.as_subclass(torch.Tensor) + doubled).sum().backward()
        return w.grad

    same_as_eager(case)


def test_one_new_object_stays_one_across_a_graph_break(same_as_eager):
    def program(x, kept):
        y = x.cos()
        y.note = [1]
        kept.append(y)
        with torch.no_grad():
            torch._dynamo.graph_break()
        y.note.append(2)
        return y, y.cos()

    def case(compile):
        leaf, kept = torch.randn(3, requires_grad=True), []
        result = compile(program)(leaf.as_subclass(Shifting), kept)
        result[1].sum().backward()
        return result, kept, leaf.grad

    assert len(same_as_eager(case, graphs=None)) == 2


def test_method_survives_a_break_among_its_arguments(same_result):
    def late(value):
        torch._dynamo.graph_break()
        return value

    same_result(lambda x: x.cos().add(late(2)).cos(), of(Shifting), graphs=None)


def test_new_leaf_is_refused_with_advice(same_result):
    def program(x):
        return Weight(x) * 2

    with pytest.raises(torch._dynamo.exc.Unsupported) as refusal:
        Compiler()(program)(plain())
    _, happened, advice = refusal.value.refusal
    assert_expected_inline(happened, """a new Weight requires grad, and a graph cannot hold a new leaf""")
    assert_expected_inline(advice, """Pass `requires_grad=False`, or make it outside the compiled code""")
    assert happened in str(refusal.value) and advice in str(refusal.value)
    same_result(program, plain, graphs=None)


def test_size_is_not_taken_for_data(same_result):
    same_result(lambda x: Bare(x.shape).zero_(), plain)


def test_tensor_passed_by_keyword_is_viewed(same_as_eager):
    same_as_eager(lambda compile: compile(lambda x: Bare(other=x))(of(Shifting)())._base is None, backend="eager")


@pytest.mark.parametrize(("dtype", "graphs"), [("float32", 1), ("float64", None)])
def test_array_gets_the_default_dtype(same_as_eager, dtype, graphs):
    same_as_eager(lambda compile: compile(lambda array: Bare(array) + 1)(numpy.ones(3, dtype)), graphs)


def test_made_from_a_list_of_tensors(same_result):
    same_result(lambda x, rows: (Bare([x[0, 0], x[1, 1]]), Bare(rows)), plain, lambda: [[plain().sum()]], graphs=None)


def test_made_from_a_list_of_instances(same_result):
    same_result(lambda x: Bare([x[0, 0], x[1, 1]]), of(Shifting), graphs=None)


def test_constructors_self_does_not_hide_the_graphs_module(same_result):
    def program(w, x):
        return Reversed.apply(Weight(w.data, False, scale=2.0) * x)

    same_result(program, weight(), lambda: plain().requires_grad_(), backend="eager")
