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


def table_of_any_size(compile):
    settings, w = {"step": 2}, Weight(torch.ones(1))
    table = functools.cache(lambda size: torch.arange(size) * settings["step"])
    program = compile(lambda x, w: x * w.scale * table(len(x)), dynamic=True)
    return lambda size: program(torch.ones(size), w), settings, table


def test_sizes_share_one_graph(same_as_eager):
    same_as_eager(lambda compile: list(map(table_of_any_size(compile)[0], range(3, 8))))


def test_lost_results_raise_until_the_cache_is_cleared():
    run, settings, table = table_of_any_size(Compiler(fullgraph=False))
    assert [run(3).tolist(), run(4).tolist()] == [[0, 4, 8], [0, 4, 8, 12]]
    settings["step"] = 3
    with pytest.raises(RuntimeError, match=r"Call `<lambda>.cache_clear\(\)`"):
        run(4)
    table.cache_clear()
    assert run(3).tolist() == [0, 6, 12]


FLOAT = pytest.param(2.0, marks=needs_torch(2, 7, "a float has a guard, and so raises as an integer does"))


@pytest.mark.parametrize("setting", [FLOAT, torch.tensor(2.0)], ids=["float", "tensor"])
def test_sizes_do_not_hide_a_setting_that_is_an_input_of_the_graph(same_as_eager, setting):
    def case(compile):
        settings, w = {"step": setting}, Weight(torch.ones(1))
        table = functools.cache(lambda size: torch.arange(size) * settings["step"])
        program = compile(lambda x, w: x * w.scale * table(len(x)), dynamic=True)
        results = [program(torch.ones(3), w)]
        settings["step"] = setting + 1
        return *results, program(torch.ones(3), w), program(torch.ones(4), w)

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
