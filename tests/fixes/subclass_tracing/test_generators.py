"""A generator runs, and an iterator moves, when an item is asked for. Dynamo would often read ahead."""

import collections
import itertools

import pytest
import torch

from dynamo_subclass_fix.torch_api.release import RELEASE
from harness import Compiler


class Weight(torch.nn.Parameter):
    scale = 2


def weight():
    return Weight(torch.arange(1.0, 4))


def noting(w, log, count=3):
    for index in range(count):
        log.append(index)
        yield w * w.scale * index


def variable_changes_first(w, log):
    factor = 1
    terms = (w * w.scale * factor for _ in range(2))
    factor = 10
    return sum(terms)


def consumer_feeds_it(w, log):
    log.append(1)
    total = w * w.scale
    for term in (w * log[-1] for _ in range(3)):
        log.append(log[-1] + 1)
        total = total + term
    return total


def steps_alternate(w, log):
    for index, (first, second) in enumerate(zip(noting(w, log), noting(w, log, 2))):
        log.append(("consumer", index))
        w = w + first * second
    return w


def stops_early(w, log):
    return any(term.dim() for term in noting(w, log)), w * w.scale


def takes_a_slice(w, log):
    return list(itertools.islice(noting(w, log), 1, 2))


def has_a_default(w, log):
    return next(noting(w, log), None), next(noting(w, log, 0), w + 1)


def is_never_started(w, log):
    noting(w, log)
    return w * w.scale


def extends_from_the_last(w, log):
    log.append(w * w.scale)
    log.extend(log[-1] * 2 for _ in range(2))
    log += (log[-1] * 3 for _ in range(2))


def extends_a_deque(w, log):
    recent = collections.deque([w * w.scale])
    recent.extend(recent[-1] * 2 for _ in range(2))
    return list(recent)


def updates_from_the_last(w, log):
    table = {0: w * w.scale}
    table.update((index, table.get(index - 1, w) * 2) for index in (1, 2))
    return table


def continues_an_iterator(w, log):
    terms = iter([w * w.scale * index for index in range(7)])
    return list(itertools.islice(terms, 2)), list(zip(range(2), terms)), next(terms), list(terms), list(terms)


def takes_pairs(w, log):
    terms = iter([w * w.scale * index for index in range(4)])
    return list(zip(terms, terms))


def loops_over_a_growing_list(w, log):
    log.append(w * w.scale)
    for term in log:
        if len(log) < 3:
            log.append(term * 2)


def writes_ahead_of_a_loop(w, log):
    terms = [w * w.scale, w + 0, w + 0]
    for index, term in enumerate(terms):
        if index < 2:
            terms[index + 1] = term * 2
    return terms


def writes_before_the_subclass_appears(w, log):
    terms = [torch.ones(3), torch.ones(3)]
    for index, term in zip(range(2), terms):
        terms[index] = term * w
    return torch.stack(terms)


def drops_one_that_catches_other_errors(w, log):
    def terms():
        try:
            yield w * w.scale
            yield w
        except (IndexError, KeyError):
            log.append("caught")

    return next(terms())


def maps_from_the_last(w, log):
    terms = [w * w.scale]
    terms.extend(map(lambda _: terms[-1] * 2, range(3)))  # noqa: C417 - `map` is the subject
    return terms


def shares_an_iterator_in_a_list(w, log):
    return w * w.scale, list(zip(*[iter([1, 2, 3, 4])] * 2))


class Cursor:
    pass


def keeps_an_iterator_in_an_object(w, log):
    cursor = Cursor()
    cursor.items = iter([1, 2, 3, 4])
    return w * w.scale, list(itertools.islice(cursor.items, 2)), list(cursor.items), list(cursor.items)


@pytest.mark.parametrize(
    "program",
    [
        maps_from_the_last,
        shares_an_iterator_in_a_list,
        keeps_an_iterator_in_an_object,
        writes_before_the_subclass_appears,
        drops_one_that_catches_other_errors,
        extends_from_the_last,
        extends_a_deque,
        updates_from_the_last,
        continues_an_iterator,
        takes_pairs,
        loops_over_a_growing_list,
        writes_ahead_of_a_loop,
        variable_changes_first,
        consumer_feeds_it,
        steps_alternate,
        stops_early,
        takes_a_slice,
        has_a_default,
        is_never_started,
    ],
)
def test_steps_run_in_eagers_order_in_one_graph(same_result, program):
    same_result(program, weight, list)


@pytest.mark.parametrize(
    "make",
    [
        lambda items: zip(items, items),
        lambda items: enumerate(items),
        lambda items: reversed(items),
        lambda items: itertools.chain(items, items),
        lambda items: itertools.islice(items, 2),
    ],
    ids=["zip", "enumerate", "reversed", "chain", "islice"],
)
def test_built_in_iterator_gives_each_item_once(same_result, make):
    def program(w):
        items = make([1, 2, 3])
        for first in items:  # noqa: B007 - it is read after the loop
            break
        return w * w.scale, first, list(items), list(items)

    same_result(program, weight)


def is_decorated_with_no_grad(w, log):
    @torch.no_grad()
    def terms():
        yield w * w.scale

    return [(term, term * w) for term in terms()]


def cleans_up(w, log):
    def terms():
        try:
            yield w * w.scale
            yield w
        finally:
            log.append("closed")

    first = next(terms())
    return first * len(log)


def spans_a_break(w, log):
    factors = [1]
    terms = (w * factors[-1] for _ in range(3))
    first = next(terms) * w.scale
    torch._dynamo.graph_break()
    factors.append(10)
    return first + sum(terms)


def raises_midway(w, log):
    def terms():
        yield w * w.scale
        raise ValueError

    try:
        for term in terms():
            log.append(term)
    except ValueError:
        log.append("caught")


@pytest.mark.parametrize("program", [cleans_up, spans_a_break, raises_midway, is_decorated_with_no_grad])
def test_generator_that_cannot_be_followed_runs_eagerly(same_result, program):
    same_result(program, weight, list, graphs=None)


@pytest.mark.skipif(RELEASE >= (2, 7), reason="torch runs generators step by step itself")
def test_unfinished_generator_is_refused_with_its_reason():
    with pytest.raises(torch._dynamo.exc.Unsupported, match="the generator `noting` is left unfinished"):
        Compiler()(lambda w: (w * w.scale, noting(w, [])))(weight())


def test_starred_target_is_a_list_and_spreading_uses_an_iterator_up(same_result):
    def program(w):
        first, *rest, last = w * w.scale, w + 1, w + 2, w + 3
        spread, unpacked = reversed(rest), iter(rest)
        one, other = unpacked
        return first, rest, last, [*spread], [*spread], one, other, list(unpacked)

    same_result(program, weight)


def test_reversed_tensor_is_a_tensor(same_result):
    same_result(lambda w: reversed(w * w.scale), weight)


def tied_layers():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    model[0].weight = model[1].weight = Weight(torch.ones(3, 3))
    return model


def test_tied_weight_is_visited_once_although_its_data_is_assigned(same_as_eager):
    def step(model):
        visits = 0
        for parameter in model.parameters():
            if isinstance(parameter, Weight):
                parameter.data = parameter.data - 0.25
                visits += 1
        return visits

    def case(compile):
        model = tied_layers()
        return compile(step)(model), model[0].weight

    same_as_eager(case)


def test_parameters_of_an_argument_are_listed_in_the_graph(same_result):
    same_result(lambda model: [*map(torch.sum, model.parameters())], tied_layers)


def test_break_within_a_list_display(same_result):
    def terms(w):
        repr(w)
        return [w * w.scale]

    same_result(lambda w: [*terms(w)], weight, graphs=None)
