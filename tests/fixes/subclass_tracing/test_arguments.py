"""How instances are handed to the compiled graph."""

import pytest
import torch
from functorch.compile import make_boxed_func
from subclass_zoo import Bare, Recording, Shifting, Weight, of, plain, weight
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.overrides import has_torch_function, has_torch_function_unary, has_torch_function_variadic
from torch.utils.checkpoint import checkpoint

from harness import needs_torch


class Movable(nn.Parameter):
    def to(self, *args, **kwargs):
        return super().to(*args, **kwargs) + 1


def classes_received(program, *arguments):
    received = []

    def backend(graph, _):
        def run(*inputs):
            received.append([type(value) for value in inputs])
            return graph(*inputs)

        return run

    compiled = torch.compile(program, backend=backend, fullgraph=True)
    for _ in range(2):
        compiled(*arguments)
    return received[-1]


@pytest.mark.parametrize("make", [of(Bare), of(Shifting), weight(), lambda: Movable(plain())])
def test_no_alias_is_made_where_no_override_can_fire(make):
    argument = make()
    assert classes_received(lambda x: x.cos() + 1, argument) == [type(argument)]


@pytest.mark.parametrize("backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.inductor)])
@pytest.mark.parametrize("trains", [True, False])
def test_override_fires_once_on_later_calls(same_as_eager, backend, trains):
    def case(compile):
        w, x, run = of(Recording)(), plain().requires_grad_(trains), compile(lambda w, x: (w.t(), x * w.add_(1)))
        for _ in range(3):
            Recording.calls.clear()
            results = run(w, x)
            if trains:
                results[1].as_subclass(torch.Tensor).sum().backward()
        return list(Recording.calls), results, w, x.grad

    same_as_eager(case, backend=backend)


def test_overridden_move_runs_once(same_result):
    same_result(lambda w: w.to(torch.float64), lambda: Movable(plain()), calls=2, backend="eager")


def test_custom_operator_keeps_dispatch(same_result):
    offset = of(Shifting)()

    @torch.library.custom_op("test_arguments::shift", mutates_args=())
    def shift(x: torch.Tensor) -> torch.Tensor:
        return x + offset.cos().as_subclass(torch.Tensor)

    shift.register_fake(torch.empty_like)
    same_result(lambda x, y: (x + 1, shift(y)), of(Bare), plain, calls=2)


def _in_checkpoint(x):
    return checkpoint(torch.enable_grad()(lambda t: t * 2), x, use_reentrant=False)


def _past_inference_mode(x):
    with torch.inference_mode(False):
        return x * 2


@pytest.mark.parametrize("program", [_in_checkpoint, _past_inference_mode])
def test_gradient_reaches_an_input_however_grad_mode_is_turned_on(same_as_eager, program):
    def case(compile):
        leaf = plain().requires_grad_()
        x = leaf.as_subclass(Bare)
        with torch.no_grad():
            y = compile(program)(x)
        y.sum().backward()
        return leaf.grad

    same_as_eager(case, backend="eager")


@torch.no_grad()
def test_view_under_no_grad_whose_base_then_changes(same_result):
    def program(x):
        view = x.t()
        result = view.sin()
        x.add_(1)
        return result

    same_result(program, lambda: torch.Tensor._make_subclass(Bare, plain(), True), calls=2)


@torch.no_grad()
def test_input_is_a_view_under_no_grad_whose_base_has_changed(same_as_eager):
    def case(compile):
        leaf = plain().requires_grad_()
        x = leaf.as_subclass(Bare)
        leaf.add_(1)
        return compile(lambda x: x.sin())(x)

    same_as_eager(case)


@needs_torch(2, 8, "mark_dynamic has no specialize_on")
@pytest.mark.parametrize("make", [lambda rows: torch.randn(rows, 3), lambda rows: of(Shifting, rows, 3)()])
def test_graph_is_compiled_again_for_a_special_size(same_as_eager, make):
    def case(compile):
        x, w, run = make(8), of(Shifting)(), compile(lambda x, w: x.cos() @ w.cos())
        torch._dynamo.mark_dynamic(x, 0, specialize_on=[lambda rows: rows == 8])
        return run(x, w), run(make(8), w), run(make(5), w)

    same_as_eager(case, graphs=2)


@needs_torch(2, 5, "only what a specialised module holds is static")
def test_weights_are_static_inputs_which_cuda_graphs_do_not_copy():
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = Weight(torch.randn(3, 4), scale=torch.randn(4))
            self.register_buffer("shift", of(Bare, 1, 4)())

        def forward(self, x):
            return x @ self.weight * self.weight.scale + self.shift

    static = set()

    def note(graph, inputs):
        places = torch._guards.TracingContext.get().fw_metadata.static_input_indices
        static.update(tuple(inputs[place].shape) for place in places)
        return make_boxed_func(graph)

    torch.compile(Layer(), backend=aot_autograd(fw_compiler=note), fullgraph=True)(plain())
    assert static == {(3, 4), (4,), (1, 4)}


def test_questions_about_overrides_do_not_open_nested_lists(same_result):
    def program(x):
        direct = has_torch_function([1, x]), has_torch_function_unary(x), has_torch_function_variadic(1, x)
        nested = has_torch_function(([x],)), has_torch_function_unary([x]), has_torch_function_variadic(1, (x,))
        return x + 1, direct, nested

    same_result(program, of(Bare))


@pytest.mark.parametrize("write", [lambda x: object.__setattr__(x, "tag"), lambda x: object.__delattr__(x, "tag", 2)])
def test_attribute_write_with_wrong_arguments_raises(write):
    x = of(Bare)()
    x.tag = 1
    with pytest.raises(TypeError, match="argument"):
        torch.compile(lambda x: (x + 1, write(x)), backend="eager")(x)
    assert x.tag == 1
