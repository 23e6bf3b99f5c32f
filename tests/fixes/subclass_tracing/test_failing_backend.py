"""A backend that fails on a graph with a subclass, which stock torch would have run eagerly."""

import pytest
import torch
from subclass_zoo import plain
from torch._dynamo.exc import BackendCompilerFailed

from dynamo_subclass_fix import watch
from harness import assert_same


def failing(graph, inputs):
    torch.set_grad_enabled(False)
    raise ValueError("no kernel for that")


def program(x):
    return x.sin() * 2


@pytest.fixture
def instance():
    class Unlucky(torch.Tensor):  # Each class is warned of once.
        pass

    return plain().as_subclass(Unlucky).requires_grad_()


def test_graph_runs_eagerly_with_one_warning_and_a_line_in_the_report(instance):
    run = torch.compile(program, backend=failing)
    with watch() as report, pytest.warns(UserWarning, match="Unlucky runs eagerly.*no kernel for that") as seen:
        results = [run(instance), run(instance[0])]
    assert_same(results, [program(instance), program(instance[0])])
    assert len([warning for warning in seen if "Unlucky" in str(warning.message)]) == 1
    assert (report.graphs, {fallback.cause for fallback in report.fallbacks}) == (0, {"subclass-error"})


def test_fullgraph_raises(instance):
    with torch.enable_grad(), pytest.raises(BackendCompilerFailed, match="no kernel for that"):
        torch.compile(program, backend=failing, fullgraph=True)(instance)


def test_graph_without_a_subclass_fails_as_on_stock():
    with torch.enable_grad(), pytest.raises(BackendCompilerFailed, match="no kernel for that"):
        torch.compile(program, backend=failing)(plain())


@pytest.mark.filterwarnings("ignore:dynamo_subclass_fix")
def test_write_to_an_inference_tensor_after_a_break_in_that_mode(instance):
    def write_after_a_break(x):
        with torch.inference_mode():
            doubled = x * 2
            torch._dynamo.graph_break()
            return doubled.add_(1)

    x = instance.detach()
    assert_same(torch.compile(write_after_a_break, backend="aot_eager")(x), write_after_a_break(x))


@pytest.mark.filterwarnings("ignore:dynamo_subclass_fix")
def test_crash_of_dynamo_after_a_break_and_before_the_instance_is_met_again():
    class Weight(torch.nn.Parameter):
        pass

    def copy_attributes(weight, x):
        tripled = weight * 3
        tripled.__dict__ = dict(vars(weight))
        x.__dict__.update(weight.__dict__)

    weight, x = Weight(plain(), requires_grad=False), plain()
    weight.scale = 2
    torch.compile(copy_attributes, backend="aot_eager")(weight, x)
    assert x.scale == 2
