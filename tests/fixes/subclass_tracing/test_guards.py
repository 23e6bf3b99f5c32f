import functools
import gc
import weakref

import pytest
import torch
from subclass_zoo import Bare, Shifting, Weight, of, plain

from dynamo_subclass_fix.torch_api.release import RELEASE
from harness import Compiler


class Measured(torch.Tensor):
    """Torch's own tensor guard would read this property."""

    @property
    def dtype(self):
        return "metres"


def calls_with(program, *factories):
    def case(compile):
        run = compile(program)
        return [run(make()) for make in factories]

    return case


def test_many_weights_share_one_graph(same_as_eager):
    factories = [of(Bare, gain=plain, **{f"unused_{i}": i}) for i in range(10)]
    same_as_eager(calls_with(lambda x: x.t() * x.gain, *factories))


def test_attribute_that_is_only_passed_on_is_not_guarded_by_value(same_as_eager):
    def program(x):
        y = x + hasattr(x, "origin")
        y.origin = x.origin
        return y

    same_as_eager(calls_with(program, of(Bare, origin="a"), of(Bare, origin="b")))


@pytest.mark.parametrize(
    ("program", "factories"),
    [
        (lambda x: x.cos(), [of(Bare), of(Shifting), plain]),
        (lambda x: x + len(x.mode), [of(Bare, mode="a"), of(Bare, mode="bb")]),
        (lambda x: x + getattr(x, "gain", 0), [of(Bare), of(Bare, gain=2)]),
        (lambda x: x + hasattr(x, "gain"), [of(Bare, gain=2), of(Bare)]),
        (lambda x: x.sin() + 1, [of(Bare), of(Bare, sin=lambda: lambda: torch.ones(1))]),
        (lambda x: x + x.numel(), [of(Measured, 2), of(Measured, 3, 1), lambda: of(Measured, 2)().double()]),
    ],
    ids=["class", "value", "absence", "presence", "shadowed method", "size and dtype past overrides"],
)
def test_difference_that_matters_recompiles(same_as_eager, program, factories):
    same_as_eager(calls_with(program, *factories), graphs=len(factories))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("gain", 5),
        ("gain", property(lambda self: 7)),
        ("scaled", lambda self: self * 0),
        ("sin", lambda self: self),
        ("__add__", lambda self, other: self),
        ("__torch_function__", torch._C._disabled_torch_function_impl),
    ],
)
def test_change_to_the_class_recompiles(same_as_eager, name, value):
    def case(compile):
        class Parent(torch.Tensor):
            gain = 2

            def scaled(self):
                return self * self.gain

        class Child(Parent):
            pass

        x, run = of(Child)(), compile(lambda x: x.scaled().sin() + 1)
        before = run(x)
        setattr(Child, name, value)
        return before, run(x)

    same_as_eager(case, graphs=2)


@pytest.mark.parametrize("cls", [Bare, Measured])
@pytest.mark.parametrize("same_first", [True, False])
def test_one_object_passed_twice_differs_from_two(same_as_eager, cls, same_first):
    def program(a, b):
        a.gain = 5
        return b * b.gain + a

    def case(compile):
        run, results = compile(program), []
        for is_same in (same_first, not same_first):
            a = of(cls, gain=1)()
            results.append(run(a, a if is_same else of(cls, gain=1)()))
        return results

    same_as_eager(case, graphs=2)


def test_compiled_code_keeps_no_instance_alive():
    run = Compiler()(lambda w: w * w.scale)
    w = Weight(plain(), False, scale=plain())
    run(w)
    references = [weakref.ref(w), weakref.ref(w.scale), weakref.ref(w.untyped_storage())]
    del w
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_identity_test_guards_on_the_other_operand(same_as_eager):
    def case(compile):
        x, run = of(Bare)(), compile(lambda query, key: query * (2 if key is query else 3))
        return run(x, None), run(x, x)

    same_as_eager(case, graphs=2)


def test_building_the_guards_runs_no_override(same_as_eager):
    class Sized(torch.nn.Parameter):
        def nbytes(self):
            return 3

    class Counted(torch.nn.Parameter):
        def numel(self):
            raise NotImplementedError

    same_as_eager(lambda compile: compile(lambda a, b: a * b * a.nbytes())(Sized(plain()), Counted(plain())))


def test_constant_result_may_be_an_instance(same_as_eager):
    def case(compile):
        w = of(Shifting, gain=2)()

        @torch._dynamo.assume_constant_result
        def table():
            return w

        run = compile(lambda x: (table().cos() * table().gain + x, table()))
        return run(plain()), run(plain()), w

    same_as_eager(case)


@pytest.mark.skipif(RELEASE >= (2, 6), reason="from torch 2.6 all guards run in C++")
@pytest.mark.parametrize("cls", [Shifting, Measured])
def test_guards_in_python_leave_an_instance_to_eager(same_result, cls):
    with torch._dynamo.config.patch(enable_cpp_guard_manager=False):
        same_result(lambda x: x.cos() * x.gain, of(cls, gain=2), graphs=None)


@pytest.mark.parametrize("program", [lambda x: x + x.is_leaf, lambda x: x + (x.grad_fn is None)])
def test_leaf_differs_from_a_tensor_with_history(same_as_eager, program):
    factories = (lambda: of(Bare)().requires_grad_(), lambda: plain().requires_grad_().as_subclass(Bare))
    same_as_eager(calls_with(program, *factories), graphs=None)


def test_guards_compute_no_cached_property(same_as_eager):
    class Lazy(torch.Tensor):
        @functools.cached_property
        def level(self):
            return self.gain * 2

    def program(x):
        x.gain = 5
        return x + x.level

    def case(compile):
        compiled, used, fresh = compile(program), of(Lazy, gain=1)(), of(Lazy, gain=1)()
        return [compiled(x) for x in (used, used, fresh)]

    same_as_eager(case, graphs=2)


@pytest.mark.parametrize("in_an_object", [False, True])
def test_instance_that_is_passed_twice_to_a_graph_for_two_is_freed(in_an_object):
    class Marked(torch.Tensor):
        pass

    class Batch:
        def __init__(self, a, b):
            self.a, self.b = a, b

    of_batch, references = Compiler()(lambda batch: batch.a * batch.b), []
    multiply = (lambda a, b: of_batch(Batch(a, b))) if in_an_object else Compiler()(lambda a, b: a * b)
    for _ in range(4):
        a, b = torch.ones(2).as_subclass(Marked), torch.ones(2).as_subclass(Marked)
        assert (multiply(a, b).tolist(), multiply(a, a).tolist()) == ([1, 1], [1, 1])
        references.append(weakref.ref(a))
    del a, b
    gc.collect()
    assert [reference() is None for reference in references] == [True] * 4


@pytest.mark.filterwarnings("error:dynamo_subclass_fix")
def test_branch_on_an_attribute_that_becomes_a_float_is_compiled():
    class Gated(torch.nn.Parameter):
        pass

    def program(w, x):
        if w.gate > 2:
            return x.tanh()
        return torch.sin(x)

    w, x, compiler = Gated(plain()), plain(), Compiler(fullgraph=False)
    run = compiler(program)
    for w.gate in (2, 0.5):
        torch.testing.assert_close(run(w, x), x.sin())
    assert len(compiler.graphs) >= 2


@pytest.mark.parametrize("route", ["test for None", "object", "context"])
def test_name_that_is_only_handed_on_may_differ(route):
    class Named(torch.Tensor):
        pass

    class Holder:
        pass

    class Keep(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.name = x.name_of_file
            return x * 2

    def program(x):
        result, name = x + 1, x.name_of_file
        if route == "object":
            holder = Holder()
            holder.name = name
            name = holder.name
        elif route == "context":
            result = Keep.apply(x)
        elif name is None:
            name = "unnamed"
        result.label = name
        return result

    compile, x = Compiler(), torch.ones(2).as_subclass(Named)
    compiled = compile(program)
    for name in ("a", "b", "c"):
        x.name_of_file = name
        assert compiled(x).label == name
    assert len(compile.graphs) == 1
    x.name_of_file = None
    assert compiled(x).label == program(x).label
