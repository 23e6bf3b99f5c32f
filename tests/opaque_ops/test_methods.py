import ctypes
import dataclasses

import native
import pytest
import torch
from native.arithmetic import pointer, raw_add_into, raw_scale

from dynamo_subclass_fix import opaque
from harness import Compiler, assert_same, needs_torch

pytestmark = pytest.mark.usefixtures("patches_off")


def like_x(self, x):
    return torch.empty(x.shape)


@dataclasses.dataclass
class Calibration:
    offset: torch.Tensor
    gain: float


def calibrate(x, calibration):
    return raw_scale(x, calibration.gain) + calibration.offset


class Layer(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor
        self.unrelated = torch.nn.Linear(3, 3)
        self.register_buffer("shift", torch.randn(3))

    @property
    def twice(self):
        return self.factor * 2

    def shifted(self, x):
        return x + self.shift

    @opaque(like=like_x)
    def kernel(self, x):
        assert isinstance(self, Layer)
        return raw_scale(self.shifted(x.to(torch.float32)), self.twice)

    def forward(self, x):
        self.shift.add_(1)
        return self.unrelated(self.kernel(x))


class Plan:
    freed = 0

    def __init__(self, factor):
        self.library, self.factor = native.load("arithmetic"), factor
        self.calibration = Calibration(torch.randn(3), 2.0)

    def __del__(self):
        Plan.freed += 1

    @opaque(like=like_x)
    def run(self, x):
        out = torch.empty(x.shape)
        self.library.scale(pointer(x), pointer(out), ctypes.c_long(x.numel()), ctypes.c_double(self.factor))
        return calibrate(out, self.calibration) + getattr(self, "extra", 0)


def test_module_method_sees_attributes_and_the_graphs_own_writes(same_as_eager):
    same_as_eager(
        lambda layers, x: layers[0](x) + layers[1](x), torch.nn.ModuleList([Layer(2), Layer(5)]), torch.randn(3)
    )


def test_object_with_a_library_handle_follows_its_attributes(backend):
    compiler, plan, x = Compiler(backend), Plan(2.0), torch.randn(3)
    compiled = compiler(lambda plan, x: plan.run(x))
    assert_same(compiled(plan, x), plan.run(x))
    freed, other = Plan.freed, Plan(2.0)
    assert_same(compiled(other, x), other.run(x))
    assert (len(compiler.graphs), Plan.freed) == (1, freed)
    for owner, name, value in ((plan, "factor", 7.0), (plan.calibration, "gain", 0.5), (plan, "extra", 1)):
        setattr(owner, name, value)
        assert_same(compiled(plan, x), plan.run(x))


def test_assignment_made_in_the_graph_is_seen(backend):
    def program(plan, x):
        plan.factor = 3.0
        first = plan.run(x)
        plan.factor = 4.0
        return first, plan.run(x)

    plan, x = Plan(2.0), torch.randn(3)
    assert_same(Compiler(backend)(program)(plan, x), program(plan, x))


def test_another_handle_is_noticed(backend):
    class Runner:
        def __init__(self, handle):
            self.handle = handle

        @opaque(like=like_x)
        def run(self, x):
            return x + self.handle.value

    compiled = Compiler(backend)(lambda runner, x: runner.run(x))
    for value in (1, 2):
        assert_same(compiled(Runner(ctypes.c_int(value)), torch.zeros(1)), torch.full((1,), float(value)))


def test_method_may_mutate_its_objects_tensors(same_as_eager):
    class Total:
        def __init__(self):
            self.sum = torch.ones(3)

        @opaque(mutates=("self",))
        def add(self, x):
            raw_add_into(self.sum, x)

    def program(total, x):
        total.add(x)
        return total.sum * 2

    same_as_eager(program, Total(), torch.randn(3))


@needs_torch(2, 2, "Dynamo cannot call a class method through an instance")
def test_static_and_class_methods(same_as_eager):
    class Kernels:
        FACTOR = 3.0

        @staticmethod
        @opaque(like=lambda x: torch.empty_like(x))
        def double(x):
            return raw_scale(x)

        @opaque(like=like_x)
        @classmethod
        def triple(cls, x):
            return raw_scale(x, cls.FACTOR)

    same_as_eager(lambda x: Kernels.double(x) + Kernels.triple(x), torch.randn(3))


def test_backward_of_a_method_gets_self(backend):
    class Scaler(torch.nn.Module):
        forward_factor, backward_factor = 2.0, 5.0

        @opaque(like=like_x, backward=lambda grads, outputs, self, x: grads[0] * self.backward_factor)
        def forward(self, x):
            return raw_scale(x, self.forward_factor)

    for run in (Scaler(), Compiler(backend)(Scaler())):
        x = torch.ones(2, requires_grad=True)
        run(x).sum().backward()
        assert_same(x.grad, torch.full((2,), 5.0))


def test_attribute_of_a_plain_tensor_is_carried(backend):
    dequantise = opaque(lambda w: raw_scale(w) * w.step, like=lambda w: torch.empty(w.shape))
    weight = torch.nn.Parameter(torch.randn(3), requires_grad=False)
    compiled = Compiler(backend)(lambda w: dequantise(w))
    for step in (2.0, 3.0):
        weight.step = torch.tensor(step)
        assert_same(compiled(weight), dequantise(weight))


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    @opaque(like=like_x)
    def shifted(self, x):
        return x + self.state.inner.shifts[0]

    @opaque(like=like_x)
    def scaled(self, x):
        return raw_scale(x, self.state.factor)


def test_tensor_deep_inside_an_object_shows_the_graphs_own_write(same_as_eager):
    def program(holder, x):
        holder.state.inner.shifts[0].add_(1)
        return holder.shifted(x)

    same_as_eager(program, Holder(state=Holder(inner=Holder(shifts=[torch.zeros(3)]))), torch.randn(3))


@needs_torch(2, 2, "there is no way to ask Dynamo what it has deferred")
def test_assignment_to_an_object_without_tensors_is_seen(same_as_eager):
    def program(holder, x):
        holder.state.factor = 3.0
        return holder.scaled(x)

    same_as_eager(program, Holder(state=Holder(factor=1.0)), torch.randn(3))
