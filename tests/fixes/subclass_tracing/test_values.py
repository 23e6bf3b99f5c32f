"""Text, numbers and comparisons that Dynamo gets wrong, in programs that torch alone would have left to eager."""

import collections
import dataclasses
import enum

import pytest
import torch

from harness import Compiler


class Weight(torch.nn.Parameter):
    scale = 2


class Mode(str, enum.Enum):
    FAST = "fast"


@dataclasses.dataclass
class Config:
    rank: int


Step = collections.namedtuple("Step", "name earlier")


def calls_of(body):
    """The number varies, so Dynamo makes a symbol of it from the second call on."""

    def case(compile):
        program, results = compile(lambda w, number: (w * w.scale, body(w, number))), []
        for number in (2, 3, 4):
            w = Weight(torch.ones(2), requires_grad=False)
            w.config, w.labels, w.table, w.same = Config(1), ["a", "b"], {"a": 1}, min(number, 3) // 3 * 3
            results.append(repr(program(w, number)[1]))
        return results

    return case


def repeats_a_row(w, number):
    rows = [[0]] * number
    rows[0].append(1)
    return rows


def appends_to_a_slice(w, number):
    labels = w.labels[:]
    labels.append("c")
    return labels, w.labels


TRACED = {
    "field": lambda w, number: f"{number}",
    "padded field": lambda w, number: f"{number:03}",
    "round": lambda w, number: round(number / 8, 2),
    "max": lambda w, number: max(number, 3.0),
    "is": lambda w, number: w.same is number,
    "range": lambda w, number: (range(10)[number], list(range(10)[number::-1])),
    "repeat": repeats_a_row,
    "slice": appends_to_a_slice,
    "list and tuple": lambda w, number: (w.labels == ("a", "b"), w.shape != [2]),
    "order": lambda w, number: collections.OrderedDict(a=1, b=2) == collections.OrderedDict(b=2, a=1),
    "unequal": lambda w, number: Config(1) != w.config,
    "enum": lambda w, number: ({"fast": 1}.get(Mode.FAST), {Mode.FAST: 1}.get("fast")),
    "keys": lambda w, number: list({2: "b", 1: "a"}.keys()),
    "set": lambda w, number: [index * 2 for index in {len(w), 0, 1}],
}


@pytest.mark.parametrize("name", TRACED)
def test_value_is_eagers_without_a_break(name):
    case = calls_of(TRACED[name])
    assert case(Compiler()) == case(lambda program: program)


def formats_before_a_write(w, number):
    text = f"{(doubled := w * 2)}"
    doubled.add_(1)
    return text


def formats_before_appending(w, number):
    items = [number]
    text = f"{items}"
    items.append(1)
    return text


def formats_after_a_change(w, number):
    w.config.rank = 9
    return f"{w.config}"


def reads_a_caught_key(w, number):
    try:
        return w.table["b"]
    except KeyError as error:
        return error.args, str(error), f"{error}"


def misses_an_attribute(w, number):
    try:
        w.config.alpha
    except AttributeError as error:
        return str(error)


def keeps_the_items(w, number):
    items = w.table.items()
    w.table["b"] = 2
    return len(items)


@pytest.mark.parametrize(
    "body",
    [
        formats_before_a_write,
        formats_before_appending,
        formats_after_a_change,
        reads_a_caught_key,
        misses_an_attribute,
        keeps_the_items,
    ],
)
def test_value_from_the_wrong_moment_is_not_used(same_as_eager, body):
    same_as_eager(calls_of(body), graphs=None)


def test_history_of_named_tuples_makes_each_shared_step_once(same_as_eager):
    def program(w):
        step = Step("input", (w * w.scale,))
        for _ in range(40):
            step = Step("add", (Step("sin", (step,)), step))
        return step

    def case(compile):
        last = compile(program)(Weight(torch.ones(1)))
        return last.earlier[0].earlier[0] is last.earlier[1]

    same_as_eager(case)
