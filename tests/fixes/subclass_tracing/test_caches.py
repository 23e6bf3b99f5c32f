"""Functions under `lru_cache`, whose bodies Dynamo would run at every call."""

import functools
import itertools

import pytest
import torch
from torch import nn

from harness import Compiler, needs_torch


class Weight(nn.Parameter):
    scale = 2


@pytest.fixture
def same_steps(same_as_eager):
    """`make` gives a step and the state that it changes. The step comes before the first use of the subclass."""

    def check(make, graphs):
        def case(compile):
            step, state = make()
            program, w = compile(lambda x, w: step(x) * w * w.scale), Weight(torch.arange(1.0, 4))
            return [program(torch.full((3,), float(index)), w) for index in range(1, 5)], state()

        same_as_eager(case, graphs)

    return check


def cached_noise():
    noise = functools.cache(lambda size: torch.randn(size))
    return lambda x: x + noise(3), list


def cached_effect():
    calls = []
    size = functools.cache(lambda: calls.append(1) or 3)
    return lambda x: x * size(), lambda: calls


def cached_buffer():
    buffer = functools.cache(lambda: torch.zeros(3))
    return lambda x: buffer().add_(x) + 0, buffer


def cached_list():
    items = functools.cache(lambda: [0])
    return lambda x: items().append(1) or x * 2, items


def cached_from_a_tensor():
    table = torch.ones(3)
    doubled = functools.cache(lambda: table * 2)
    return lambda x: doubled() + table.add_(x), doubled


def cached_nested_list():
    state = functools.cache(lambda: {"seen": []})
    return lambda x: state()["seen"].append(1) or x * len(state()["seen"]), state


def cached_set():
    members = functools.cache(lambda: {0})
    return lambda x: members().add(1) or x * 2, lambda: sorted(members())


@pytest.mark.parametrize("make", [cached_list, cached_nested_list, cached_set])
def test_container_in_a_cache_lasts_between_calls(same_steps, make):
    same_steps(make, graphs=None)


@pytest.mark.parametrize("make", [cached_buffer, cached_from_a_tensor])
def test_tensor_in_a_cache_is_an_input_of_one_graph(same_steps, make):
    same_steps(make, graphs=1)


@pytest.mark.parametrize("make", [cached_noise, cached_effect])
def test_body_with_an_effect_runs_once_and_is_refused_with_its_reason(same_steps, make):
    same_steps(make, graphs=None)
    torch._dynamo.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="cached-call"):
        same_steps(make, graphs=1)


@pytest.mark.parametrize("make", [float, lambda base: torch.full((3,), float(base))], ids=["number", "tensor"])
@pytest.mark.parametrize("is_filled_first", [False, True])
def test_result_outlasts_its_setting_until_the_cache_is_cleared(same_as_eager, make, is_filled_first):
    def case(compile):
        settings, w = {"base": 2}, Weight(torch.ones(3))
        factor = functools.lru_cache(lambda: make(settings["base"]))
        program = compile(lambda w: w * w.scale * factor())
        results = [factor() if is_filled_first else program(w)]
        settings["base"] = 5
        results.append(program(w))
        factor.cache_clear()
        return *results, program(w), factor.cache_info().currsize

    same_as_eager(case, graphs=None)


def tables(compile, step=2, maxsize=None):
    settings, w = {"step": step}, Weight(torch.ones(1))
    table = functools.lru_cache(maxsize)(lambda size: torch.arange(size) * settings["step"])
    program = compile(lambda x, w: x * w.scale * table(len(x) - 1).sum(), dynamic=True)
    return lambda size: program(torch.ones(size + 1), w), settings, table


def test_sizes_share_one_graph_and_fill_the_cache(same_as_eager):
    def case(compile):
        run, _, table = tables(compile)
        return list(map(run, range(3, 8))), table.cache_info().currsize

    same_as_eager(case)


@pytest.mark.parametrize("step", [2, 2.0, torch.tensor(2.0)], ids=["integer", "float", "tensor"])
@pytest.mark.parametrize("maxsize", [None, 1])
def test_each_size_keeps_its_result_for_as_long_as_in_eager(same_as_eager, step, maxsize):
    def case(compile):
        run, settings, table = tables(compile, step, maxsize)
        results = [run(3), run(4)]
        settings["step"] = step + 1
        results += [run(4), run(3), run(5)]
        table.cache_clear()
        return *results, run(4)

    same_as_eager(case, graphs=None)


@pytest.mark.parametrize("route", [lambda table: table, lambda table: table.data], ids=["counted", "data"])
def test_write_to_a_cached_tensor_shows_for_its_size(same_as_eager, route):
    def case(compile):
        run, _, table = tables(compile)
        results = [run(3), run(4)]
        route(table(4)).add_(1)
        return *results, run(4), run(3)

    same_as_eager(case, graphs=None)


class Plan:
    def __init__(self, factor):
        self.factor = factor


def test_change_to_a_cached_object_shows_for_its_size(same_as_eager):
    def case(compile):
        plan, w = functools.cache(lambda size: Plan(size * 2)), Weight(torch.ones(1))
        program = compile(lambda x, w: x * w.scale * plan(len(x)).factor, dynamic=True)
        results = [program(torch.ones(size), w) for size in (3, 4)]
        plan(4).factor = 100
        return results, [program(torch.ones(size), w) for size in (3, 4)]

    same_as_eager(case, graphs=None)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.diagonal = Weight(torch.randn(3, 3)), 0

    def forward(self, x):
        return mask_of(self, len(x)) @ x @ self.weight


@functools.lru_cache
def mask_of(layer, size):
    return torch.ones(size, size).tril(layer.diagonal)


@needs_torch(2, 5, "each module has its own graph")
def test_objects_share_one_graph(same_as_eager):
    def case(compile):
        program = compile(lambda layer: layer(torch.ones(3, 3)))
        return [program(Layer()) for _ in range(10)]

    same_as_eager(case)


def test_each_object_keeps_its_result(same_as_eager):
    def case(compile):
        layers, x = [Layer(), Layer()], torch.ones(3, 3)
        programs = list(map(compile, layers))
        results = [program(x) for program in programs]
        layers[1].diagonal = 1
        return results, [program(x) for program in programs]

    same_as_eager(case, graphs=None)


def test_body_sees_what_the_compiled_code_has_set(same_as_eager):
    def case(compile):
        settings, counter = {"base": 0}, itertools.count(3)
        factor = functools.cache(lambda: settings["base"] * 2)

        def program(w, base):
            settings["base"] = base
            return w * w.scale * factor()

        compiled, w = compile(program), Weight(torch.ones(1))
        return [compiled(w, next(counter)) for _ in range(3)]

    same_as_eager(case, graphs=None)


def test_cached_result_that_leaves_the_graph_is_the_one_in_the_cache():
    buffer = functools.cache(lambda: torch.zeros(3))
    compiled = Compiler()(lambda w: (w * w.scale, buffer()))
    assert compiled(Weight(torch.ones(3)))[1] is buffer()


def test_cached_function_of_a_weight_keeps_its_first_result():
    doubled, w = functools.cache(lambda w: w.detach() * w.scale), Weight(torch.ones(1))
    compiled = Compiler(fullgraph=False)(lambda w: doubled(w) + w)
    assert compiled(w) == 3
    w.data.add_(1)
    assert compiled(w) == 4


def test_cache_that_only_saves_time_stays_in_the_graph(same_steps):
    def make():
        table = functools.cache(lambda size: torch.arange(size) * 2)
        return lambda x: x * table(3), list

    same_steps(make, graphs=1)


def test_cache_in_a_program_without_a_subclass_is_traced_through():
    step, _ = cached_noise()
    compile = Compiler()
    compile(step)(torch.ones(3))
    assert len(compile.graphs) == 1
