"""Awkward subclasses and neighbours. Each case ends in eager's result or in a clear error."""

import concurrent.futures
import dis
import functools
import threading

import pytest
import torch
from subclass_zoo import Bare, Shifting, of, plain, weight
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import TensorVariable
from torch.utils._pytree import tree_map_only

import dynamo_subclass_fix
from dynamo_subclass_fix.patching.seams import Seams
from harness import Compiler, assert_same, needs_torch

pytestmark = needs_torch(2, 4, "subclasses are not traced")


class Record:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Untouchable(Record):
    def refuse(self, *args):
        raise SystemExit

    __repr__ = __eq__ = __deepcopy__ = __bool__ = refuse


class Wrapper(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, raw, extra):
        return torch.Tensor._make_wrapper_subclass(cls, raw.shape, dtype=raw.dtype)

    def __init__(self, raw, extra):
        self.raw, self.extra = raw, extra

    def __repr__(self):
        return "Wrapper"

    def __tensor_flatten__(self):
        return ["raw"], self.extra

    @staticmethod
    def __tensor_unflatten__(inner, extra, outer_size, outer_stride):
        return Wrapper(inner["raw"], extra)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = func(*tree_map_only(cls, lambda x: x.raw, args), **(kwargs or {}))
        return tree_map_only(torch.Tensor, lambda raw: cls(raw, args[0].extra), result)


def cyclic_record():
    record = Record()
    record.me = record
    return record


def cyclic_list():
    items = []
    items.append(items)
    return items


def clique():
    members = [Record() for _ in range(12)]
    for member in members:
        member.peers = list(members)
    return members[0]


def chain():
    return functools.reduce(lambda rest, _: Record(rest=rest), range(5000), None)


def huge_list():
    return list(range(10**5))


def record_of_huge_list():
    return Record(items=list(range(10**4)))


def record_of_lock():
    return Record(lock=threading.Lock())  # It cannot be copied.


@pytest.mark.parametrize("make", [cyclic_record, cyclic_list, clique, chain, huge_list, Untouchable])
def test_awkward_attribute_is_passed_on_as_it_is(make):
    def program(x):
        y = x.sin()
        y.extra = x.extra
        return y

    x = of(Bare, extra=make)()
    result = Compiler()(program)(x)
    assert torch.equal(result, x.sin())
    assert result.extra is x.extra


@pytest.mark.parametrize("make", [cyclic_record, record_of_huge_list, record_of_lock])
def test_awkward_metadata_of_a_wrapper_is_passed_on_as_it_is(make):
    compiler = Compiler()
    program = compiler(lambda x: x.sin())
    for x in (Wrapper(plain(), make()),) * 2:
        result = program(x)
        assert torch.equal(result.raw, x.raw.sin())
        assert result.extra is x.extra
    assert len(compiler.graphs) == 1


def test_results_that_hold_each_other_keep_doing_so():
    def program(x):
        y, z = x.sin(), x.cos()
        y.me, y.others, z.others = y, [z], {"y": y}
        return y

    x = of(Bare)()
    assert_same(Compiler()(program)(x), program(x))


@pytest.mark.parametrize("is_caught", [True, False])
def test_property_that_raises_does_so_when_compiled(is_caught):
    class Faulty(torch.Tensor):
        @property
        def gain(self):
            raise ValueError("no gain")

    def forgiving(x):
        try:
            return x.sin() * x.gain
        except ValueError:
            return x.cos()

    x = of(Faulty)()
    if is_caught:
        assert_same(Compiler(fullgraph=False)(forgiving)(x), forgiving(x))
    else:
        with pytest.raises(ValueError, match="no gain"):
            Compiler(fullgraph=False)(lambda x: x.sin() * x.gain)(x)


class Endless(torch.Tensor):
    @property
    def gain(self):
        return self.gain

    def cos(self):
        return self.cos()

    def __add__(self, other):
        return self + other

    def __getattr__(self, name):
        return getattr(self.missing, name)

    def __setattr__(self, name, value):
        setattr(self, name, value)


ENDLESS_PROGRAMS = {
    "property": lambda x: x.sin() * x.gain,
    "method": lambda x: x.cos(),
    "operator": lambda x: x + 1,
    "__getattr__": lambda x: x.sin() * x.unknown,
    "__setattr__": lambda x: setattr(x, "mark", x.sin()),
}


@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.parametrize("override", ENDLESS_PROGRAMS)
def test_override_that_recurses_for_ever_raises_and_spoils_nothing(override, fullgraph):
    x = of(Endless)()
    with pytest.raises(RuntimeError, match="maximum recursion depth"):
        Compiler("eager", fullgraph)(ENDLESS_PROGRAMS[override])(x)
    assert_same(Compiler("eager")(lambda x: x.sin())(x), x.sin())


def test_threads_share_one_compiled_function():
    def program(x, w):
        y = x.cos() @ w * w.scale
        y.scale = w.scale
        return y

    def work(inputs):
        start.wait(60)
        return [compiled(*inputs) for _ in range(20)]

    # On stock 2.11, overlapping calls with fullgraph=True stop the whole process from resuming after a graph break.
    compiler, start = Compiler(fullgraph=False), threading.Barrier(4)
    compiled = compiler(program)
    inputs = [(of(cls)(), weight(requires_grad=False, scale=plain())()) for cls in (Shifting, Bare) * 2]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for results, arguments in zip(pool.map(work, inputs), inputs):
            for result in results:
                assert_same(result, program(*arguments))
    counters = torch._dynamo.utils.counters
    assert compiler.graphs
    assert not counters["graph_break"] + counters["unimplemented"]


@pytest.mark.parametrize("they_come_first", [True, False])
def test_another_librarys_wrapper_in_dynamo_works_beside_ours(they_come_first):
    class Doubling(torch.Tensor):
        def twice(self):
            return self * 2

    def check():
        x = of(Doubling)()
        torch._dynamo.reset()
        assert_same(
            Compiler("eager")(lambda x, y: x.twice() + y.sin())(x, x.as_subclass(torch.Tensor)), x * 2 + x.sin()
        )

    def wrap_like_another_library():
        inner = TensorVariable.call_method

        @functools.wraps(inner)
        def spy(self, tx, name, *args, **kwargs):
            seen.append(name)
            return inner(self, tx, name, *args, **kwargs)

        theirs.setattr(TensorVariable, "call_method", spy)

    seen, ours = [], TensorVariable.call_method
    with pytest.MonkeyPatch.context() as theirs:
        if not they_come_first:
            wrap_like_another_library()
        with dynamo_subclass_fix.disabled():
            if they_come_first:
                wrap_like_another_library()
        check()
        assert "sin" in seen
        with dynamo_subclass_fix.disabled():
            theirs.undo()
    check()
    assert TensorVariable.call_method is ours


def test_another_librarys_instruction_handler_outlasts_ours(monkeypatch):
    from dynamo_subclass_fix.torch_api.bytecode import precede_instruction

    table, opcode, seams, offered = [*InstructionTranslator.dispatch_table], dis.opmap["NOP"], Seams(), []
    table[opcode] = lambda tx, instruction: offered.append("stock")
    monkeypatch.setattr(InstructionTranslator, "dispatch_table", table)
    precede_instruction(seams, "NOP", lambda tx, instruction: offered.append("ours"))
    seams.commit()
    theirs = table[opcode] = functools.partial(table[opcode])
    seams.revert()
    assert table[opcode] is theirs
    theirs(None, None)
    assert offered == ["stock"]
