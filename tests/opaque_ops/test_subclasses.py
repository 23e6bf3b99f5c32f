import dataclasses

import pytest
import torch
from native.arithmetic import add_into, raw_add_into, raw_scale, same_shape
from torch.utils._pytree import tree_map_only

import dynamo_subclass_fix
from dynamo_subclass_fix import opaque
from harness import Compiler, assert_same, describe, needs_torch

traced = needs_torch(2, 4, "subclasses are not traced")


@dataclasses.dataclass
class Statistics:
    offset: torch.Tensor
    bits: int


class Quantised(torch.nn.Parameter):
    def __new__(cls, data, step, statistics):
        self = torch.Tensor._make_subclass(cls, data, False)
        self.step, self.statistics = step, statistics
        return self

    @opaque(like=same_shape)
    def unpack(self):
        return raw_scale(self, self.step) + self.statistics.offset


class Tagged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, Tagged):
            result.unit = getattr(args[0], "unit", None)
        return result


class Scaled(torch.Tensor):
    def __new__(cls, codes, step):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=codes.dtype)

    def __init__(self, codes, step):
        self.codes, self.step = codes, step

    def __repr__(self):
        return f"Scaled({self.codes}, {self.step})"

    def __tensor_flatten__(self):
        return ["codes"], self.step

    @staticmethod
    def __tensor_unflatten__(inner, step, size, stride):
        return Scaled(inner["codes"], step)

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func.namespace != "aten":
            raise NotImplementedError(func)
        return Scaled(func(*tree_map_only(Scaled, lambda x: x.codes, args), **(kwargs or {})), args[0].step)


def weight(step=0.5):
    return Quantised(torch.randn(4), step, Statistics(torch.randn(4), 4))


def tagged(unit="m", requires_grad=False):
    x = torch.randn(4).as_subclass(Tagged).requires_grad_(requires_grad)
    x.unit = unit
    return x


@traced
@pytest.mark.parametrize(
    "make", [weight, tagged, lambda: Scaled(torch.randn(4), 2.0)], ids=["parameter", "override", "wrapper"]
)
def test_kernel_sees_class_and_attributes(backend, make):
    seen = []

    @opaque(like=lambda items: torch.empty(1))
    def look(items):
        seen.append(describe(items))
        return torch.ones(1)

    argument = make()
    Compiler(backend)(lambda x: look([x]))(argument)
    look([argument])
    assert_same(*seen)


@traced
def test_method_of_a_subclass_serves_many_weights_and_follows_changes(backend):
    compiler = Compiler(backend)
    compiled = compiler(lambda w: w.unpack())
    for w in (weight(), weight()):
        assert_same(compiled(w), w.unpack())
    assert len(compiler.graphs) == 1
    w.step = 3.0
    assert_same(compiled(w), w.unpack())


@traced
def test_weight_and_layer_that_refer_to_each_other(backend):
    @opaque(like=same_shape)
    def unpack(w):
        return raw_scale(w, w.module.weight.step)

    layer = torch.nn.Module()
    layer.weight = weight()
    layer.weight.module = layer
    assert_same(Compiler(backend)(lambda layer: unpack(layer.weight))(layer), unpack(layer.weight))


@traced
def test_result_has_the_class_and_attributes_of_eager(backend):
    @opaque(like=lambda x: torch.empty_like(x))
    def double(x):
        return torch.empty_like(x).copy_(raw_scale(x))

    def program(x):
        return double(x + 1)

    x = tagged()
    assert program(x).unit == "m"
    assert_same(Compiler(backend)(program)(x), program(x))


@traced
def test_wrapper_result(backend):
    @opaque(like=lambda x: torch.empty_like(x))
    def double(x):
        return Scaled(raw_scale(x.codes), x.step)

    x = Scaled(torch.randn(4), 2.0)
    assert_same(Compiler(backend)(lambda x: double(x))(x), double(x))


@traced
def test_result_of_another_class_than_like_gives_is_an_error(backend):
    @opaque(like=same_shape)
    def double(x):
        return x * 2

    with pytest.raises(RuntimeError, match="`double`: it returned a Tagged where `like` gives a Tensor"):
        Compiler(backend)(lambda x: double(x))(tagged())


@traced
def test_subclass_is_mutated(backend):
    w, x = weight(), torch.randn(4)
    expected = w.data + x
    Compiler(backend)(lambda w, x: add_into(w, x))(w, x)
    assert torch.equal(w.data, expected)


@traced
def test_changing_an_attribute_is_an_error(backend):
    @opaque(like=same_shape)
    def requantise(w):
        w.step = 1.0
        return raw_scale(w)

    with pytest.raises(RuntimeError, match="`requantise`: it changes the items or attributes of `w`"):
        Compiler(backend)(lambda w: requantise(w))(weight())


@traced
def test_backward_sees_class_and_attributes(backend):
    @opaque(like=same_shape, backward=lambda grads, outputs, x, w: (grads[0] * w.unpack() * len(x.unit), None))
    def product(x, w):
        return raw_scale(x, len(x.unit)) * w.unpack()

    def checkpointed(x, w):
        return torch.utils.checkpoint.checkpoint(product, x, w, use_reentrant=False)

    w = weight()
    for run in (product, checkpointed, Compiler(backend)(lambda x, w: product(x, w))):
        x = tagged("km", requires_grad=True)
        run(x, w).sum().backward()
        assert torch.equal(x.grad, w.unpack() * 2)


@needs_torch(2, 4, "a wrapper subclass cannot be an input")
def test_called_from_torch_dispatch(backend):
    class Negating(Scaled):
        @staticmethod
        def __tensor_unflatten__(inner, step, size, stride):
            return Negating(inner["codes"], step)

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.neg.default:
                return opaque_scale(args[0].codes, -args[0].step)
            return Negating(func(args[0].codes, *args[1:], **(kwargs or {})), args[0].step)

    opaque_scale = opaque(raw_scale, like=same_shape)
    x = Negating(torch.randn(4), 2.0)
    assert_same(Compiler(backend)(lambda x: x.neg())(x), x.codes * -2)


def test_without_the_patches_a_subclass_gives_eagers_result(backend):
    def program(w, x):
        return w.unpack() + x

    w, x = weight(), torch.randn(4)
    with dynamo_subclass_fix.disabled():
        assert_same(Compiler(backend, fullgraph=False)(program)(w, x), program(w, x))


@traced
@pytest.mark.parametrize("make", [lambda: torch.nn.Parameter(torch.randn(4)), lambda: weight().requires_grad_()])
def test_kernel_sees_the_gradient_of_an_argument(backend, make):
    @opaque(mutates="parameter")
    def ascend(parameter):
        if parameter.grad is not None:
            raw_add_into(parameter, parameter.grad)

    compiled, parameter = Compiler(backend)(lambda parameter: ascend(parameter)), make()
    expected = parameter.detach() + 3
    with torch.no_grad():
        for parameter.grad in (None, torch.ones(4), None, torch.full((4,), 2.0)):
            compiled(parameter)
    assert_same(parameter.detach(), expected)


@traced
def test_graph_does_not_follow_changes_to_the_first_wrappers_metadata(backend):
    decode = opaque(lambda x: raw_scale(x.codes, x.step[0]), like=same_shape)
    compiled = Compiler(backend)(lambda x: decode(x))
    first, second = (Scaled(torch.ones(1), [2.0]) for _ in range(2))
    compiled(first)
    first.step[0] = 5.0
    assert compiled(second).item() == 2
