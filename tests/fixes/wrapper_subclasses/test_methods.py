import dataclasses
import functools
import zlib

import numpy
import pytest
import torch
import torch.nn.functional as F
from subclass_zoo import Bare, of, plain, weight
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from wrapper_zoo import Boxed

from dynamo_subclass_fix import TraceableTensor
from harness import Compiler


class Grid:
    """An ordinary object: it equals only itself."""

    def __init__(self, step):
        self.step = step


@dataclasses.dataclass
class GridRecord:
    step: float


class Unflattenable(torch.Tensor):
    """Its sine is scaled by the grid's step and shifted, so stale metadata shows in the values."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner, grid, shift=0):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, strides=inner.stride(), dtype=inner.dtype)

    def __init__(self, inner, grid, shift=0):
        self.inner, self.grid, self.shift = inner, grid, shift

    def __repr__(self):
        return type(self).__name__

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        first = next(arg for arg in args if isinstance(arg, cls))
        result = func(*tree_map_only(cls, lambda x: x.inner, args), **(kwargs or {}))
        if func is torch.ops.aten.sin.default:
            result = result * first.grid.step + first.shift
        return tree_map_only(torch.Tensor, lambda inner: cls(inner, first.grid, first.shift), result)


class Gridded(Unflattenable):
    def __tensor_flatten__(self):
        return ["inner"], (self.grid, self.shift)

    @staticmethod
    def __tensor_unflatten__(inner, context, outer_size, outer_stride):
        return Gridded(inner["inner"], *context)

    @classmethod
    def on_unit_grid(cls, values):
        return cls(values, Grid(1.0))

    def is_contiguous(self):
        return "always"

    def describe(self):
        return f"shifted by {self.shift}"

    def shifted_further(self):
        self.shift += 1
        return self.sin()

    @property
    def step(self):
        return self.grid.step


def gridded(kind=Grid, step=2.0, shift=0):
    return lambda: Gridded(plain(), kind(step), shift)


each_kind = pytest.mark.parametrize("kind", [Grid, GridRecord])


@each_kind
def test_equal_metadata_shares_a_graph_and_results_carry_the_callers_object(same_as_eager, kind):
    def case(compile):
        inputs, run = [gridded(kind)() for _ in range(3)], compile(lambda x: x.sin())
        return [(y := run(x), y.grid is x.grid) for x in inputs]

    same_as_eager(case)


@each_kind
def test_metadata_changed_between_calls_recompiles(same_as_eager, kind):
    def case(compile):
        x, run = gridded(kind)(), compile(lambda x: x.sin())
        first = run(x).inner
        x.grid.step = 3.0
        second = run(x).inner
        x.shift = 1
        return first, second, run(x).inner

    same_as_eager(case, graphs=3)


@each_kind
def test_metadata_changed_during_the_call_is_seen(same_result, kind):
    def program(x):
        before = x.sin().inner
        x.grid.step = 5.0
        middle = x.sin().inner
        x.shift = 7
        y = x.cos()
        y.shift = 8
        return before, middle, x.sin(), y, y.sin()

    same_result(program, gridded(kind))


@each_kind
def test_constructed_with_an_object(same_as_eager, kind):
    def program(values, given):
        made = kind(3.0)
        return Gridded(values, given).sin(), Gridded(values * 2, grid=made, shift=1).sin(), made

    def case(compile):
        run, results = compile(program), []
        for given in (kind(2.0), kind(2.0)):
            first, second, made = run(plain(), given)
            results.append((first, second, first.grid is given, second.grid is made))
        return results

    same_as_eager(case)


def test_constructed_by_a_class_method_or_from_the_type(same_result):
    same_result(
        lambda x: (Gridded.on_unit_grid(x.inner).sin(), x.on_unit_grid(x.inner), type(x)(x.inner + 1, x.grid)),
        gridded(),
    )


def test_own_methods_and_properties(same_result):
    def program(x):
        y = x.cos()
        return (
            y.is_contiguous(),
            y.describe(),
            x.__tensor_flatten__()[0],
            y.step,
            y.grid.step,
            y.shifted_further(),
            x.shifted_further(),
        )

    same_result(program, gridded())


@each_kind
def test_gradients_with_new_metadata_each_call(same_as_eager, kind):
    def case(compile):
        run, grads = compile(lambda x: x.cos() * 2), []
        for _ in range(2):
            x = Trainable(plain(), kind(2.0)).requires_grad_()
            y = run(x)
            y.backward(torch.ones_like(y))
            grads.append(x.grad.inner)
        return grads

    same_as_eager(case, graphs=2 if kind is Grid else 1)


class Trainable(Unflattenable):
    __tensor_flatten__ = Gridded.__tensor_flatten__

    @staticmethod
    def __tensor_unflatten__(inner, context, outer_size, outer_stride):
        return Trainable(inner["inner"], *context)


class Stepped(TraceableTensor):
    codes: torch.Tensor
    grid: GridRecord

    def dense(self):
        return self.codes * self.grid.step


def test_metadata_changed_between_the_passes_is_refused():
    w, x = Stepped(plain(), GridRecord(2.0)), plain().requires_grad_()
    loss = Compiler()(lambda x: (x * w).sum())(x)
    w.grid.step = 3.0
    with pytest.raises(RuntimeError, match="dynamo_subclass_fix: `grid` of a Stepped changed between"):
        loss.backward()


def test_replaced_inner_tensor_is_right(same_result):
    def program(x):
        x.inner = x.inner * 2
        return x.sin()

    same_result(program, gridded(), graphs=None)


def test_wrapper_meets_a_parameter_subclass(same_result):
    same_result(lambda x, w: x * w * w.scale, gridded(), weight(requires_grad=False, scale=2))


def test_wrapper_without_the_protocol_runs_eagerly(same_result):
    same_result(lambda x: (x * 2).sin(), lambda: Unflattenable(plain(), Grid(2.0)), graphs=None)


@pytest.mark.inductor
def test_wrapper_within_a_wrapper_under_inductor(same_result):
    def nested():
        return Trainable(Trainable(plain(), GridRecord(1.0)), GridRecord(2.0))

    same_result(lambda x: x.cos() + 1, nested, backend="inductor")


class Quantised(Gridded):
    """Answers `linear` itself and doubles every product, so an override that is repeated shows in the values."""

    gain = 1.0

    @staticmethod
    def __tensor_unflatten__(inner, context, outer_size, outer_stride):
        return Quantised(inner["inner"], *context)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is F.linear:
            return F.linear(args[0], args[1].restored())
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            return result.inner * 2 if func is torch.mul else result

    def restored(self):
        return self.inner * self.gain

    def mixed(self, other):
        return self.inner * other.scale

    def checksummed(self, other):
        other.mul_(2)
        return self.inner + other * (zlib.crc32(b"untraceable") % 7)

    def __len__(self):
        return 9

    def __getattr__(self, name):
        if name == "twice":
            return self.shift * 2
        raise AttributeError(name)


def quantised():
    return Quantised(plain(), Grid(2.0), 1)


@pytest.mark.parametrize("function", [F.linear, torch.mul])
def test_wrappers_override_is_given_the_other_subclass(same_result, function):
    same_result(lambda x, w: function(x, w), of(Bare), quantised)


def test_method_reads_another_subclass(same_result):
    same_result(lambda w, other: w.mixed(other), quantised, weight(scale=3.0))


def test_method_sees_what_is_not_flattened(same_as_eager, monkeypatch):
    def case(compile):
        w, run = quantised(), compile(lambda w: w.restored() + w.cos().restored())
        monkeypatch.setattr(Quantised, "gain", 1)
        first = run(w)
        monkeypatch.setattr(Quantised, "gain", 5)
        return first, run(w)

    same_as_eager(case, graphs=2)


def test_method_that_cannot_be_traced_runs_in_the_graph(same_result):
    def program(w, x):
        x.add_(1)
        return w.checksummed(x)

    same_result(program, quantised, plain)


def test_own_len_and_getattr(same_result):
    same_result(lambda w, x: x * len(w) + w.twice, quantised, plain)


def test_property_sees_a_write_to_the_metadata(same_result):
    def program(w, x):
        before = w.step
        w.grid.step = 5.0
        return x * before + w.step

    same_result(program, gridded(), plain)


def test_symbolic_size_in_metadata_comes_out_as_a_number(same_as_eager):
    def case(compile):
        run = compile(lambda x: Gridded(x * 2, GridRecord(1.0), x.shape).cos(), dynamic=True)
        return [run(torch.ones(rows, 2)) for rows in (3, 4)]

    same_as_eager(case, graphs=2)


def test_metadata_that_was_shared_may_later_be_apart(same_as_eager):
    def case(compile):
        run, first = compile(lambda x, y: (x.sin(), y.sin())), gridded()()
        return [(run(first, other), other) for other in (Gridded(plain(), first.grid), gridded()())]

    same_as_eager(case, graphs=2)


def test_replaced_data_is_right(same_result):
    def program(x, y):
        x.data = y
        return x.inner + 1

    same_result(program, gridded(), gridded(), graphs=None)


def test_constructor_may_run_after_a_graph_break(same_as_eager):
    def case(compile):
        grid = Grid(2.0)
        grid.itself = grid
        return compile(lambda x, grid: Gridded(x + 1, grid).sin())(plain(), grid).inner

    same_as_eager(case, graphs=None)


class SlottedGrid:
    __slots__ = ("step",)

    def __init__(self, step):
        self.step = step


def holding(extra):
    def make(step, kind=Grid):
        grid = kind(step)
        grid.extra = extra(grid)
        return grid

    return make


@dataclasses.dataclass
class LinkedGrid:
    step: float
    extra: object = None


def doubling_chain(_, links=60):
    return functools.reduce(lambda tail, _: Grid((tail, tail)), range(links), None)


AWKWARD_GRIDS = {
    "slots": SlottedGrid,
    "cyclic dataclass": functools.partial(holding(lambda grid: grid), kind=LinkedGrid),
    "array": functools.partial(holding(lambda _: numpy.arange(3)), kind=LinkedGrid),
    "shared parts": holding(doubling_chain),
    "deep": holding(lambda _: functools.reduce(lambda tail, _: Grid(tail), range(3000), None)),
}


@pytest.mark.parametrize("kind", AWKWARD_GRIDS.values(), ids=AWKWARD_GRIDS)
def test_awkward_metadata_is_guarded_by_content(same_as_eager, kind):
    def case(compile):
        x, run = gridded(kind)(), compile(lambda x: x.sin())
        results = [run(x), run(x)]
        x.grid.step = 3.0
        return [(y.inner, y.grid is x.grid) for y in (*results, run(x))]

    same_as_eager(case, graphs=2)


def test_list_that_is_only_passed_on_is_not_traced(same_as_eager):
    def case(compile):
        notes = [1]
        notes.append(notes)
        return compile(lambda x: x.cos())(Gridded(plain(), Grid(1.0), notes)).shift is notes

    same_as_eager(case)


class Sized(Gridded):
    @staticmethod
    def __tensor_unflatten__(inner, context, outer_size, outer_stride):
        return Sized(inner["inner"], *context)

    def size(self):
        return self.inner.shape


def test_size_that_takes_no_argument(same_result):
    same_result(lambda x: x.cos().inner * x.size()[0], lambda: Sized(plain(), Grid(1.0)), graphs=None)


class Writable(Quantised):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __tensor_unflatten__(inner, context, outer_size, outer_stride):
        return Writable(inner["inner"], *context)

    def halve(self):
        self.inner.div_(2)

    def is_as_defined(self):
        return self.inner + (type(self).halve is Writable.halve)


def test_methods_and_operations_see_each_others_writes(same_result):
    def program(w):
        w.mul_(3)
        first = w.restored()
        w.halve()
        return first, w.cos()

    same_result(program, lambda: Writable(plain(), Grid(1.0)), calls=2)


def test_method_of_a_result_knows_its_class(same_result):
    same_result(lambda w: w.cos().is_as_defined(), lambda: Writable(plain(), Grid(1.0)))


@pytest.mark.parametrize("through_wrapper", [True, False])
def test_write_is_seen_in_the_wrapper_and_its_inner_tensor(same_result, through_wrapper):
    def program(w):
        inner = w.inner
        (w if through_wrapper else inner).mul_(2)
        return inner + 1, w.cos()

    same_result(program, lambda: Writable(plain(), Grid(1.0)), calls=2)


class Measured(Gridded):
    """Its constructor puts the size deep into the metadata."""

    def __init__(self, inner, grid, shift=0):
        super().__init__(inner, grid or {"rows": [len(inner.shape), inner.shape[0]], "of": GridRecord(inner.shape)})

    @staticmethod
    def __tensor_unflatten__(inner, context, outer_size, outer_stride):
        return Measured(inner["inner"], *context)


def test_symbolic_size_deep_in_metadata_comes_out_as_a_number(same_as_eager):
    def case(compile):
        run = compile(lambda x: Measured(x * 2, None), dynamic=True)
        return [run(torch.ones(rows, 2)) for rows in (3, 4, 3)]

    same_as_eager(case, graphs=2)


def test_result_has_its_methods_and_lacks_other_attributes(same_result):
    def program(x):
        y = x.cos()
        try:
            missing = y.nothing
        except AttributeError:
            missing = "missing"
        return y, missing, hasattr(y, "describe"), hasattr(y, "nothing"), getattr(y, "nothing", 1)

    same_result(program, gridded())


def test_deleted_attribute_is_gone(same_result):
    def program(x, p):
        del x.shift
        return p * hasattr(x, "shift")

    same_result(program, gridded(), plain, graphs=None)


def test_metadata_written_past_setattr_is_seen(same_result):
    def program(x):
        object.__setattr__(x, "shift", 4)
        return x.sin()

    same_result(program, gridded(), graphs=None)


def test_metadata_written_through_the_dict_is_seen(same_result):
    def program(x):
        x.__dict__["shift"] = 4
        return x.sin()

    same_result(program, gridded(), graphs=None)


def test_metadata_written_through_vars_is_seen(same_result):
    def program(x):
        vars(x)["shift"] = 4
        return x.sin()

    same_result(program, gridded(), graphs=None)


def test_changed_metadata_of_a_wrapper_that_a_subgraph_transposes(same_result):
    def program(x, y):
        x.grid.step = 5.0
        return checkpoint(lambda y: x.T.sin().inner + y, y, use_reentrant=False)

    same_result(program, gridded(), plain)


class Parent(Gridded):
    factors = []

    @classmethod
    def name(cls):
        return cls.__name__

    @property
    def offset(self):
        return None


class Child(Parent):
    @staticmethod
    def __tensor_unflatten__(inner, context, outer_size, outer_stride):
        return Child(inner["inner"], *context)

    def by_class_method(self):
        return self.inner * len(super().name())

    def by_property(self):
        return self.inner * (2 if super().offset is None else 3)

    def by_class_data(self):
        return self.inner * (2 if super().factors else 3)

    def by_torchs_property(self):
        return self.inner * (2 if super().requires_grad else 3)

    def by_lookup(self):
        return self.inner * super().__getattribute__("shift")


@pytest.mark.parametrize("method", [name for name in vars(Child) if name.startswith("by_")])
def test_super_in_a_method(same_result, method):
    same_result(lambda x: getattr(x, method)(), lambda: Child(plain(), Grid(2.0), 2))


class Doubled(TraceableTensor):
    halves: torch.Tensor

    def dense(self):
        return self.halves * 2


@pytest.mark.parametrize("shape", [(3, 5), (2, 3, 5)])
def test_result_with_dynamic_sizes_has_its_strides(same_as_eager, shape):
    def case(compile):
        result = compile(lambda x: Doubled(x + 1), dynamic=True)(torch.randn(shape))
        return result.stride(), result.dense()

    same_as_eager(case)


@pytest.mark.parametrize("is_shadowed", [False, True])
def test_input_sees_an_attribute_that_the_graph_has_set_on_a_base_class(same_as_eager, is_shadowed):
    def case(compile):
        base = type("Base", (Boxed,), {"gain": 2.0})
        wrapper = type("Derived", (base,), {})(plain())
        if is_shadowed:
            wrapper.gain = 5.0

        def program(x):
            base.gain = 3.0
            return x.inner * x.gain

        return compile(program)(wrapper), base.gain

    same_as_eager(case, graphs=None)
