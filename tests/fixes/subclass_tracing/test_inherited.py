"""Plain Python that Dynamo gets wrong, in programs that torch alone would have left to eager at their subclass."""

import collections
import functools
import itertools
import random

import numpy
import pytest
import torch
from torch import nn

from dynamo_subclass_fix.torch_api.release import RELEASE
from harness import Compiler, assert_same


class Weight(nn.Parameter):
    scale = 2


def run(make, compile):
    """`make` gives a step and the state that it changes. The step comes before the first use of the subclass."""
    torch.manual_seed(0)
    step, state = make()
    program, w = compile(lambda x, w: step(x) * w * w.scale), Weight(torch.arange(1.0, 4))
    return [program(torch.full((3,), float(index)), w) for index in range(1, 5)], state()


def check(make, fullgraph):
    compile = Compiler(fullgraph=fullgraph)
    assert_same(run(make, compile), run(make, lambda program: program))
    assert compile.graphs


class Doubling:
    def __set__(self, owner, value):
        owner.stored = 2 * value


class Options:
    stored, by_descriptor = 1, Doubling()

    @property
    def by_property(self):
        return self.stored

    @by_property.setter
    def by_property(self, value):
        self.stored = 2 * value


def setter(name):
    options = Options()

    def step(x):
        setattr(options, name, 3)
        return x * options.stored

    return step, lambda: vars(options)


def operators_in_place():
    table, members, items = {"a": 1}, {1}, [1]

    def step(x):
        same_table, same_members, same_items = table, members, items
        same_table |= {"b": 2}
        same_members |= {2}
        same_items *= 2
        return x * len(table) * len(members) * len(items)

    return step, lambda: (table, sorted(members), items)


def equal_lists():
    first, second = [1], [1]
    same = first
    return lambda x: x * (2 if first is second else 3) * (5 if first is same else 7), list


def history(method):
    recent = collections.deque(maxlen=2)

    def step(x):
        getattr(recent, method)(x)
        return sum(recent) * recent[0] * (recent.maxlen or 0)

    return step, lambda: list(recent)


@pytest.mark.parametrize("name", ["by_property", "by_descriptor"])
def test_setter_runs_where_the_program_assigns(name):
    check(functools.partial(setter, name), fullgraph=True)


def test_operator_in_place_changes_the_container_under_all_its_names():
    check(operators_in_place, fullgraph=False)


@pytest.mark.parametrize("dynamic", [False, True])
def test_size_plus_a_tuple_is_a_size(same_result, dynamic):
    def program(x, w):
        size = x.shape + (1,)  # noqa: RUF005 - this sum is what is tested
        return size, x.view(size) * w * w.scale

    same_result(program, lambda: torch.ones(2), lambda: Weight(torch.ones(3)), dynamic=dynamic)


def test_equal_lists_are_not_the_same_list():
    check(equal_lists, fullgraph=True)


@pytest.mark.parametrize("method", ["append", "appendleft"])
def test_deque_from_outside_keeps_its_bound(method):
    check(functools.partial(history, method), fullgraph=(2, 6) <= RELEASE < (2, 16))


def test_containers_that_compiled_code_makes_keep_their_classes():
    def program(w):
        groups = collections.defaultdict(list)
        groups["a"].append(w * w.scale)
        return groups, collections.deque([w + 1, w + 2])

    w = Weight(torch.ones(2))
    groups, queue = Compiler()(program)(w)
    assert (type(groups), groups.default_factory, type(queue)) == (collections.defaultdict, list, collections.deque)
    assert_same([dict(groups), list(queue)], [{"a": [w * 2]}, [w + 1, w + 2]])


@pytest.mark.parametrize("kind", [list, set])
def test_two_containers_that_become_one_are_compiled_again(kind):
    def program(w, written, read):
        (written.append if kind is list else written.add)(1)
        return w * w.scale * len(read)

    compiled, w, both = Compiler(fullgraph=kind is list)(program), Weight(torch.ones(2)), kind()
    assert compiled(w, kind(), kind()).tolist() == [0, 0]
    assert compiled(w, both, both).tolist() == [2, 2]


def test_answer_of_is_holds_for_the_lists_of_each_call():
    compiled = Compiler()(lambda w, first, second: w * w.scale * (3 if first is second else 1))
    w, both = Weight(torch.ones(1)), [1]
    assert [compiled(w, *lists).item() for lists in ([[1], [1]], [both, both], [[1], [1]])] == [2, 6, 2]


class Single(type):
    def __call__(cls):
        cls.only = cls.only or super().__call__()
        return cls.only


def singleton():
    class Counter(metaclass=Single):
        only, count = None, 0

    def step(x):
        Counter().count += 1
        return x * Counter().count

    Counter().count = 5
    return step, lambda: Counter().count


class Finishing(type):
    def __call__(cls, value):
        made = super().__call__(value + 1)
        made.value = made.value * 2
        return made


class Finished(metaclass=Finishing):
    def __init__(self, value):
        self.value = value


def test_metaclass_that_passes_the_call_on_is_traced():
    check(lambda: (lambda x: Finished(x).value, list), fullgraph=True)


def test_property_without_a_setter_raises_where_the_program_assigns():
    class Fixed:
        value = property(lambda _: 1)

    def program(w, fixed):
        result = w * w.scale
        try:
            fixed.value = 3
        except AttributeError:
            return result + 1
        return result

    assert Compiler(fullgraph=False)(program)(Weight(torch.ones(1)), Fixed()) == 3


def own_generator():
    generator = random.Random(1)
    return lambda x: x * generator.random(), generator.random


def test_numpy_draws_from_its_own_generator(same_as_eager):
    def case(compile):
        numpy.random.seed(1)
        program = compile(lambda w: torch.as_tensor(numpy.random.rand(3)) * w * w.scale)
        return [program(Weight(torch.ones(3))) for _ in range(2)], numpy.random.rand()

    same_as_eager(case, graphs=None)


@pytest.mark.parametrize("make", [singleton, own_generator])
def test_state_that_dynamo_would_make_anew_lasts_between_calls(make):
    check(make, fullgraph=False)


@pytest.mark.filterwarnings("ignore:.*global hooks")
@pytest.mark.parametrize(
    "register",
    [
        nn.Module.register_forward_hook,
        nn.Module.register_forward_pre_hook,
        lambda _, hook: nn.modules.module.register_module_forward_hook(hook),
    ],
    ids=["forward", "before forward", "for all modules"],
)
def test_hook_that_is_registered_after_the_first_call_runs(register):
    layer, x = nn.Linear(3, 3), torch.ones(3)
    layer.weight = Weight(layer.weight.data)

    def program(x):
        return layer(x) * layer.weight.scale

    compiled = Compiler()(program)
    before = compiled(x)
    with register(layer, lambda module, given, *results: (*results, *given)[0] * 3 if module is layer else None):
        assert_same(compiled(x), program(x))
    assert_same(compiled(x), before)


@pytest.mark.filterwarnings("ignore:dynamo_subclass_fix")
def test_storage_that_is_filled_and_freed_is_there_in_between():
    gathered, w = torch.ones(1000), Weight(torch.ones(1000), requires_grad=False)
    gathered.untyped_storage().resize_(0)

    def program(w):
        gathered.untyped_storage().resize_(4000)
        gathered.copy_(w * w.scale)
        total = gathered.sum()
        gathered.untyped_storage().resize_(0)
        return total

    assert Compiler(fullgraph=False)(program)(w) == 2000
    assert gathered.untyped_storage().size() == 0


def test_calls_may_nest_as_deep_as_torch_alone_can_inline(same_result):
    def nested(w, depth=45):
        return nested(w, depth - 1) + 1 if depth else w * w.scale

    same_result(nested, lambda: Weight(torch.ones(2)))


def sum_while_changing(read, change):
    table, total = {1: 1, 2: 2}, 0
    for item in read(table):
        change(table)
        total += item[-1] if isinstance(item, tuple) else item
    return total


@pytest.mark.parametrize(
    "read",
    [
        lambda d: d,
        lambda d: d.items(),
        lambda d: d.values(),
        lambda d: enumerate(d.values()),
        lambda d: iter(d),
        lambda d: map(abs, d.values()),
        lambda d: (v for _, (_, v) in enumerate(d.items())),
        lambda d: itertools.chain(d.values(), [0]),
    ],
)
@pytest.mark.parametrize("change", [lambda d: d.update({2: 10}), lambda d: d.update({3: 3}), lambda d: d.pop(2, 0)])
def test_loop_sees_what_changes_in_its_dictionary(same_as_eager, read, change):
    def case(compile):
        program = compile(lambda w: w * w.scale * sum_while_changing(read, change))
        try:
            return program(Weight(torch.ones(2)))
        except RuntimeError as error:
            return str(error)

    same_as_eager(case, graphs=None)


def test_loop_that_replaces_the_values_it_has_read_is_traced(same_result):
    def program(w):
        table = {"first": w, "second": w * w.scale}
        for name, value in table.items():
            table[name] = value + 1
        return table

    same_result(program, lambda: Weight(torch.ones(2)))


def test_spreading_an_iterator_into_a_call_uses_it_up(same_result):
    def program(w):
        first, second = iter([1, 2]), iter([3, 4])
        return w * max(*first) * (lambda a, b, c: a + b + c)(*second, c=1), list(first), list(second)

    same_result(program, lambda: Weight(torch.ones(2)))


def test_next_sees_what_has_changed_in_its_dictionary(same_result):
    def program(w):
        table = {"first": w * w.scale, "second": w}
        values = iter(table.values())
        table["second"] = next(values) + 1
        return next(values)

    same_result(program, lambda: Weight(torch.ones(2)), graphs=None)


@pytest.mark.parametrize("changed", [0, 1], ids=["subclass", "plain"])
def test_weight_that_is_unfrozen_after_the_first_call_is_trained(same_as_eager, changed):
    def case(compile):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        model[0].weight = Weight(model[0].weight.data)
        compiled = compile(lambda x: model(x).sum())
        for is_trained in (False, True):
            model[changed].weight.requires_grad_(is_trained)
            compiled(torch.ones(2)).backward()
        return [each.grad for each in model.parameters()]

    same_as_eager(case, graphs=2)


@pytest.mark.parametrize("changed", [0, 1], ids=["subclass", "plain"])
def test_weight_that_is_converted_after_the_first_call_has_a_new_graph(same_as_eager, changed):
    def case(compile):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        model[0].weight = Weight(model[0].weight.data)
        compiled = compile(lambda x: [layer(x.to(layer.weight.dtype)).detach() for layer in model])
        return compiled(torch.ones(2)), model[changed].double() and compiled(torch.ones(2))

    same_as_eager(case, graphs=2)
