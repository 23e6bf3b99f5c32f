import dataclasses

import pytest
import torch
from subclass_zoo import plain, weight
from torch.utils._pytree import tree_map_only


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
