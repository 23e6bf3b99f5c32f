"""Metadata that torch's own comparison would miss, and metadata that a wrapper's code makes."""

import collections
import dataclasses
import types

import pytest
import torch
from subclass_zoo import plain
from wrapper_zoo import Boxed, with_factor

from dynamo_subclass_fix.tracing.wrappers import snapshots


class Recipe:
    def __init__(self, gain=1.0):
        self.gain = gain


class Named(Recipe):
    def __eq__(self, other):
        return type(other) is Named


@dataclasses.dataclass
class Uncompared:
    gain: float = dataclasses.field(default=1.0, compare=False)


def layer():
    module = torch.nn.Module()
    module.gain = 1.0
    return module


KINDS = {
    "namespace": lambda: types.SimpleNamespace(gain=1.0),
    "own eq": Named,
    "uncompared field": Uncompared,
    "class": lambda: type("Shared", (), {"gain": 1.0}),
    "module": layer,
    "dict with attributes": lambda: type("Options", (collections.OrderedDict,), {"gain": 1.0})(),
}


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_change_deep_in_the_metadata_is_seen(same_as_eager, make):
    cls = with_factor(lambda self: self.label.gain.gain)

    def case(compile):
        x, run = cls(plain(), Recipe(make())), compile(lambda x: x.sin().inner)
        first = run(x)
        x.label.gain.gain = 2.0
        return first, run(x)

    same_as_eager(case, graphs=2)


@pytest.mark.parametrize("kind", [Named, Uncompared])
def test_equal_metadata_that_differs_in_what_is_read_needs_its_own_graph(same_as_eager, kind):
    cls = with_factor(lambda self: self.label.gain)

    def case(compile):
        run = compile(lambda x: x.sin().inner)
        return [run(cls(plain(), kind(gain))) for gain in (1.0, 2.0, 1.0)]

    same_as_eager(case, graphs=2)


def test_results_share_no_fresh_metadata_between_calls(same_as_eager):
    class Tagged(Boxed):
        def __init__(self, inner, label=None, size=None, stride=None):
            super().__init__(inner, label or Recipe([]))

    def program(x):
        made = Tagged(x + 1)
        return made, made * 2

    def case(compile):
        run = compile(program)
        first = run(plain())
        first[0].label.gain.append(1)
        second = run(plain())
        return first, second, second[0].label is second[1].label

    same_as_eager(case)


def test_attribute_that_a_handler_gives_a_result_is_kept(same_result):
    class Noted(Boxed):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_dispatch__(func, types, args, kwargs)
            result.made_by = str(func)
            return result

    same_result(lambda x: x.cos(), lambda: Noted(plain()))


def test_shared_table_is_read_once_for_each_call(monkeypatch):
    table, reads = list(range(100)), []
    weights = [Boxed(plain(), Recipe(table)) for _ in range(10)]
    run = torch.compile(lambda x: sum(x * w for w in weights), backend="eager", fullgraph=True)
    run(plain())
    parts_of = snapshots.parts_of
    monkeypatch.setattr(snapshots, "parts_of", lambda value, *names: reads.append(value) or parts_of(value, *names))
    with torch._dynamo.config.patch(error_on_recompile=True):
        run(plain())
    assert sum(value is table for value in reads) == 1
