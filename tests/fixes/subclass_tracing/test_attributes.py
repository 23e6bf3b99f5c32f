import copy
import dataclasses
import functools

import pytest
import torch
from subclass_zoo import Bare, of, plain


class Clamped:
    def __set_name__(self, owner, name):
        self.key = f"_{name}"

    def __get__(self, instance, owner=None):
        return self if instance is None else getattr(instance, self.key)

    def __set__(self, instance, value):
        setattr(instance, self.key, min(value, 5))

    def __delete__(self, instance):
        delattr(instance, self.key)


class Described(torch.Tensor):
    __slots__ = ("slot",)
    rate = 2
    limit = Clamped()

    def times(self, factor, shift=0):
        return self * factor + shift

    triple = functools.partialmethod(times, 3, shift=1)

    @property
    def double_rate(self):
        return self.rate * 2

    @double_rate.setter
    def double_rate(self, value):
        self.rate = value // 2

    @double_rate.deleter
    def double_rate(self):
        del self.rate

    @property
    def broken(self):
        return self.absent

    @functools.cached_property
    def columns(self):
        return self.size(1)

    @classmethod
    def family(cls):
        return len(cls.__name__) + cls.rate

    @staticmethod
    def seven():
        return 7


class Hooked(torch.Tensor):
    def __getattr__(self, name):
        if name.startswith("size_"):
            return len(name)
        raise AttributeError(name)

    def __setattr__(self, name, value):
        object.__setattr__(self, name, value + 1)

    def __delattr__(self, name):
        super().__setattr__("deleted", name)
        super().__delattr__(name)


class Intercepting(torch.Tensor):
    def __getattribute__(self, name):
        value = super().__getattribute__(name)
        return value * 10 if name == "rate" else value


class Agreeable(torch.Tensor):
    def __getattr__(self, name):
        return None


@dataclasses.dataclass
class Notes:
    unit: str
    tags: list


READS = {
    "class attribute": lambda x: x * x.rate * type(x).rate * x.__class__.rate,
    "method": lambda x: x.times(2, shift=1).times(3),
    "method through the class": lambda x: Described.times(x, 2),
    "bound method kept": lambda x: [method(2) for method in (x.times, x.add)],
    "partial method": lambda x: x.triple(),
    "class and static methods": lambda x: x + x.family() + Described.family() + x.seven() + Described.seven(),
    "property": lambda x: x * x.double_rate,
    "cached property": lambda x: x + x.columns + x.columns,
    "descriptor": lambda x: x * x.limit,
    "slot": lambda x: x * x.slot,
    "empty slot": lambda x: x + hasattr(x + 1, "slot"),
    "default": lambda x: x + getattr(x, "absent", 4) + getattr(x, "rate", 9),
    "property that raises": lambda x: x + hasattr(x, "broken") + getattr(x, "broken", 3),
    "class without the name": lambda x: x + hasattr(type(x), "absent") + getattr(type(x), "absent", 3),
    "dictionary": lambda x: (x + vars(x)["_limit"], sorted(x.__dict__)),
    "callable": lambda x: x + callable(x) + callable(x.times) + callable(x.sin),
}


@pytest.mark.parametrize("program", READS.values(), ids=READS)
def test_reads_follow_the_descriptor_protocol(same_result, program):
    same_result(program, of(Described, limit=9, slot=3))


def write_everything(x):
    x.limit, x.double_rate, x.slot, x.note = 8, 10, 4, x.sum()
    result = x * x.limit * x.rate * x.slot
    del x.double_rate, x.limit
    return result, x.rate, hasattr(x, "limit")


def write_through_the_dictionary(x):
    x.early = 1
    vars(x).update({"late": 2, "rate": 7})
    x.last = x.late + x.rate
    del x.__dict__["early"]
    return x * x.last, hasattr(x, "early")


def replace_the_dictionary(x):
    x.lost = 1
    x.__dict__ = {"rate": 6}
    x.kept = 2
    return x * x.rate, hasattr(x, "lost")


def make_and_delete(x):
    x.passing = x.slot = 1
    del x.passing, x.slot
    return x + 1


def refer_to_itself(x):
    x.me = x
    return x.me + 1


WRITES = [write_everything, write_through_the_dictionary, replace_the_dictionary, make_and_delete, refer_to_itself]


@pytest.mark.parametrize("program", WRITES)
def test_writes_reach_an_input(same_result, program):
    same_result(program, of(Described))


@pytest.mark.parametrize("program", WRITES)
def test_writes_stay_on_a_new_instance(same_result, program):
    def on_result(x):
        y = x + 1
        return program(y), y

    same_result(on_result, of(Described))


def test_swapped_attributes_are_read_before_either_is_written(same_result):
    def swap(x):
        x.left, x.right = x.right, x.left
        return x + 1

    same_result(swap, of(Bare, left=plain, right=plain), calls=3)


def test_attribute_hooks_run_once(same_result):
    def program(x):
        x.count = 1
        x.other = x.size_abc
        del x.other
        return x * x.count, hasattr(x, "nothing"), getattr(x, "size_", 0)

    same_result(program, of(Hooked))


def test_getattribute_is_traced(same_result):
    same_result(lambda x: x.sin() * x.rate, of(Intercepting, rate=2), calls=2)


@pytest.mark.parametrize("dynamic", [False, True])
def test_hook_that_answers_everything_misleads_no_probe(same_as_eager, dynamic):
    def case(compile):
        layer = torch.nn.Module()
        layer.gain = of(Agreeable)()
        run = compile(lambda x: x * layer.gain + (x.anything is None), dynamic=dynamic)
        return [run(of(Agreeable)()) for _ in range(2)]

    same_as_eager(case)


def test_missing_attribute_can_be_caught(same_result):
    def program(x):
        try:
            return x + x.absent
        except AttributeError:
            return x - 1

    same_result(program, of(Bare))


@pytest.mark.parametrize("program", [lambda x: x.absent, lambda x: delattr(x, "absent"), lambda x: x.slot])
def test_missing_attribute_raises(program):
    with pytest.raises(AttributeError):
        torch.compile(lambda x: (x + 1, program(x)), backend="eager")(of(Described)())


def test_class_attribute_writes_are_seen_and_kept(same_as_eager):
    def case(compile):
        class Counted(torch.Tensor):
            seen = 0

        class Child(Counted):
            pass

        def program(x):
            Counted.seen += 2
            type(x).own = x.seen
            return x * x.own

        return compile(program)(of(Child)()), Counted.seen, vars(Child)["own"]

    same_as_eager(case)


def test_object_made_in_the_graph_is_stored_on_an_input(same_result):
    def program(x):
        x.notes = Notes("m", [x + 1])
        return x * 2

    def case(x):
        return program(x), x.notes.unit, x.notes.tags

    same_result(case, of(Bare))


@pytest.mark.parametrize("copier", [copy.copy, copy.deepcopy])
@pytest.mark.parametrize("make", [lambda: {"unit": "m", "tags": [1]}, lambda: Notes("m", [1])], ids=["dict", "object"])
def test_metadata_is_copied_as_the_copy_module_does(same_as_eager, copier, make):
    def program(x):
        y = x + 1
        y.notes = copier(x.notes)
        return y

    def case(compile):
        x = of(Bare, notes=make)()
        y = compile(program)(x)
        mine, theirs = (notes if isinstance(notes, dict) else vars(notes) for notes in (y.notes, x.notes))
        return y, y.notes is x.notes, mine["tags"] is theirs["tags"]

    same_as_eager(case)


def test_instance_is_copied_with_its_attributes(same_result):
    def program(x):
        twin = copy.copy(x)
        twin.mul_(2)
        return twin, twin.tags is x.tags

    same_result(program, of(Bare, tags=lambda: [1]))


def test_plain_tensors_beside_an_instance_lack_its_attributes(same_result):
    same_result(lambda x, p: sum(t * getattr(t, "gain", 5) for t in (x, p, p + 1)), of(Bare, gain=2), plain)


@pytest.mark.parametrize("copier", [copy.copy, copy.deepcopy])
def test_copies_of_plain_tensors_keep_attributes_and_sharing(same_result, copier):
    def program(x, tagged, p):
        y = x + 1
        whole, row = copier([p, p[0]])
        whole.add_(1)
        return y, row, copier(tagged)

    same_result(program, of(Bare), of(torch.Tensor, tag=3), plain, graphs=None)


def test_function_assumed_constant_is_given_the_instance(same_result):
    gain_of = torch.compiler.assume_constant_result(lambda x: getattr(x, "gain", 1))
    same_result(lambda x: x * gain_of(x), of(Bare, gain=3))
