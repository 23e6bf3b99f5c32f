"""Numbers that are shown while Dynamo traces `.item()`, as `fullgraph=True` makes it do on new releases."""

import pytest
import torch
from functorch.compile import make_boxed_func
from subclass_zoo import Bare, Recording, Shifting
from torch._dynamo.backends.common import aot_autograd

from harness import Compiler


@pytest.fixture(autouse=True)
def capturing():
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        yield


def in_the_call(x):
    y = x.cos()
    print(f"mean {y.mean().item():.3f}", y.sum().item(), y.argmax())
    return y + 1


def with_arithmetic(x):
    y = x.cos()
    print(100 * y.sum().item() / x.size(0), y.argmax().item() / 2, abs(y.min().item() - y.max().item()))
    return y + 1


def before_a_write(x):
    total = x.sum()
    before = total.item()
    print("between", total.add_(1))
    print(before, total.item())
    return total * 2


def of_an_input_that_changes(x):
    before = x[0].item()
    x.add_(1)
    print(before)
    return x * 2


PROGRAMS = [in_the_call, with_arithmetic, before_a_write, of_an_input_that_changes]


def calls():
    return [(torch.arange(size) + 0.25,) for size in (3, 4)]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("program", PROGRAMS)
def test_number_is_shown_as_in_eager(same_output, program, dynamic):
    same_output(program, calls, dynamic=dynamic)


@pytest.mark.inductor
def test_number_is_shown_as_in_eager_under_inductor(same_output):
    same_output(before_a_write, calls, backend="inductor", dynamic=True)


@pytest.mark.parametrize("program", PROGRAMS)
def test_float_that_is_only_shown_leaves_no_scalar_in_the_compiled_graph(program):
    """On a GPU the graph would wait for it, and Inductor would crash when it records what follows."""

    def record(graph, inputs):
        operators.extend(str(node.target) for node in graph.graph.nodes)
        return make_boxed_func(graph)

    operators = []
    torch.compile(program, backend=aot_autograd(fw_compiler=record), fullgraph=True)(*calls()[0])
    assert operators
    assert [name for name in operators if "scalar_dense" in name or "scalar_tensor" in name] == []


@pytest.mark.parametrize("cls", [Bare, Shifting, Recording])
def test_number_of_a_subclass(same_output, cls):
    def program(x):
        y = x.cos()
        print(x.item() * 2, y.item())
        return y, list(Recording.calls)

    same_output(program, lambda: [(torch.tensor(0.25).as_subclass(cls),)], before_each=Recording.calls.clear)


def test_number_that_the_graph_needs_too(same_output):
    def program(x):
        count = (x > 1).sum().item()
        print(count / 2)
        return x + count

    same_output(program, calls)


def test_long_sum_is_left_in_the_graph(same_output):
    def program(x):
        total = x.sum().item()
        for _ in range(60):
            total = total + total
        print(total)
        return x + 1

    same_output(program, calls, backend="eager", dynamic=False)


def test_number_is_shown_before_a_failure(transcript):
    def program(x, places):
        print(x.sum().item() / 2)
        return x[places]

    with transcript() as stream, pytest.raises(IndexError):
        Compiler()(program)(torch.ones(3), torch.tensor([5]))
    assert stream.getvalue() == "1.5\n"
