"""Things that the code of real subclasses does."""

import copy
import math
import types

import pytest
import torch
from subclass_zoo import Bare, Reversed, Shifting, Weight, of, plain, weight
from torch import nn

from dynamo_subclass_fix.torch_api.release import RELEASE
from harness import needs_torch


class Labelled(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        first = next((arg for arg in args if isinstance(arg, cls)), None)
        missing = next((arg for arg in args if isinstance(arg, str)), "nothing")
        with torch._C.DisableTorchFunction():
            result = func(*args, **(kwargs or {}))
            if not torch.is_tensor(result):
                return result
            result = result.as_subclass(cls)
        result.label = first.label, missing, torch.overrides.resolve_name(func)
        result.is_method = torch.overrides.is_tensor_method_or_property(func)
        return result


def test_override_disables_all_dispatch_and_asks_about_the_function(same_result):
    same_result(lambda x: torch.cos(x.sin()), of(Labelled, label="x"))


def test_all_dispatch_is_disabled_before_the_first_use(same_result):
    def program(x):
        with torch._C.DisableTorchFunction():
            return x.cos()

    same_result(program, of(Shifting))


class Movable(torch.Tensor):
    def to(self, *args, **kwargs):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        return super().to(device=device, dtype=dtype, non_blocking=non_blocking) + 1

    def __deepcopy__(self, memo):
        return self.clone() * 2

    @property
    def data(self):
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, values):
        self.writes += 1
        torch.Tensor.data.__set__(self, values)


def test_override_of_to_parses_its_arguments(same_result):
    same_result(lambda x, y: (x.to("cpu", torch.float64), x.to(y), x.to(dtype=torch.half)), of(Movable), plain)


class Narrowing(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return (result[0], torch.half, *result[2:]) if func is torch._C._nn._parse_to else result


def test_parsing_the_arguments_of_to_reaches_an_override(same_result):
    same_result(lambda x, y: x.to(y), of(Movable), of(Narrowing))


def test_own_deepcopy(same_result):
    same_result(lambda x: copy.deepcopy(x), of(Movable))


def test_own_data_setter_runs_once(same_result):
    def program(x, y):
        x.data = y * 2
        return x + 1

    same_result(program, of(Movable, writes=0), plain)


def test_parameter_without_data(same_result):
    same_result(lambda x: (x + 1, Weight(None, False)), plain)


def test_make_subclass_by_keyword(same_result):
    same_result(lambda x: torch.Tensor._make_subclass(Bare, x + 1, require_grad=False), plain)


def test_storage_offset_is_guarded(same_as_eager):
    def case(compile):
        run, rows = compile(lambda x: x + x.storage_offset()), plain()
        return [run(torch.Tensor._make_subclass(Bare, row)) for row in (rows[0], rows[1])]

    same_as_eager(case, graphs=2)


def test_product_keeps_the_class(same_result):
    same_result(lambda x: math.prod([x, x]), of(Bare))


def test_math_function_asks_own_float(same_result):
    four = type("Four", (torch.Tensor,), {"__float__": lambda self: 4.0})
    same_result(lambda x, y: y * math.sqrt(x), of(four), plain, graphs=None)


def test_membership_is_by_identity_first(same_result):
    same_result(lambda x, y: (x + 1, x in [x, y], x not in (y, x)), of(Bare, 1), lambda: torch.ones(1))


@needs_torch(2, 5, "there is no nn.Buffer")
def test_buffer_of_an_instance_is_a_buffer(same_result):
    same_result(lambda x: x + isinstance(x, nn.Buffer), lambda: nn.Buffer(of(Bare)()))


def test_own_instance_check_is_respected(same_result):
    class ByMark(type):
        def __instancecheck__(cls, instance):
            return hasattr(instance, "mark")

    marked = ByMark("Marked", (), {})
    same_result(lambda x: x + isinstance(x, marked), of(Bare, mark=1), graphs=None)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_sees_plain_tensors(same_as_eager):
    def case(compile):
        scripted = torch.jit.trace(lambda x: x.cos(), plain())
        return compile(lambda x: scripted(x + 1) + 1)(of(Shifting)())

    same_as_eager(case, graphs=None)


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_quantised_and_dequantised(same_result):
    def program(x):
        return torch.quantize_per_tensor(x, 0.5, 0, torch.qint8).dequantize()

    same_result(program, of(Bare), graphs=None, backend="eager")


def test_instance_inside_vmap(same_result):
    same_result(lambda w, x: torch.vmap(lambda row: (w @ row).sin())(x), of(Bare), plain)


def test_function_that_returns_its_input_with_an_override(same_as_eager):
    def case(compile):
        x = of(Shifting)().requires_grad_()
        y = compile(lambda x: Reversed.apply(x * 2).cos())(x)
        y.sum().backward()
        return y, x.grad

    same_as_eager(case)


class Frozen(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.w = w
        return x @ w.data

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.w.data.t() * ctx.w.is_leaf, None


def test_backward_reads_the_data_of_a_weight(same_as_eager):
    def case(compile):
        x = plain().requires_grad_()
        compile(lambda x, w: Frozen.apply(x, w))(x, weight(requires_grad=False)()).sum().backward()
        return x.grad

    same_as_eager(case)


@needs_torch(2, 12, "a graph cannot hold a new leaf")
def test_intermediate_may_require_grad(same_result):
    same_result(lambda x: (x.detach().requires_grad_() * 2).detach(), of(Bare))


@needs_torch(2, 12, "backward() breaks the graph")
@pytest.mark.parametrize("clears_first", [True, False])
def test_traced_backward_and_grad_agree(same_as_eager, clears_first):
    def program(w):
        if clears_first:
            w.grad = None
        (w * w).sum().backward()
        return None if clears_first else w.grad * 2

    def case(compile):
        w = weight()()
        w.grad = plain()
        with torch._dynamo.config.patch(trace_autograd_ops=True):
            return compile(program)(w), w.grad

    same_as_eager(case, graphs=None)


def test_idle_dropout_of_an_unwrapped_argument_shares_its_storage(same_as_eager):
    class Unwrapping(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return func(args[0].as_subclass(torch.Tensor), *args[1:], **(kwargs or {}))

    def case(compile):
        values = plain()
        result = compile(lambda x: nn.functional.dropout(x, 0.5, False))(values.as_subclass(Unwrapping))
        return result.data_ptr() == values.data_ptr()

    same_as_eager(case)


def test_isinstance_finds_a_marked_parameter_in_nested_tuples(same_result):
    same_result(lambda x: x * isinstance(x, (int, (str, torch.nn.Parameter))), lambda: torch.nn.Parameter(of(Bare)()))


def test_tensors_own_method_is_no_python_method(same_result):
    same_result(lambda x: x * isinstance(x.add, types.MethodType), of(Bare))


@pytest.mark.parametrize("cls", [Bare, Shifting])
def test_hook_on_a_computed_instance_changes_the_gradient(same_as_eager, cls):
    def program(w):
        y = (w * 2).as_subclass(cls)
        y.register_hook(lambda grad: grad * 5)
        return (y * 3).as_subclass(torch.Tensor).sum()

    def case(compile):
        w = torch.ones(3, requires_grad=True)
        compile(program)(w).backward()
        return w.grad

    same_as_eager(case, graphs=None)


@pytest.mark.skipif(RELEASE >= (2, 5), reason="from torch 2.5 Dynamo answers `hasattr` on a plain tensor itself")
def test_attribute_deleted_from_a_plain_tensor_is_gone(same_result):
    def program(x, p):
        y = x * 2
        p.note = 1
        del p.note
        return y * hasattr(p, "note")

    same_result(program, of(Bare), plain, graphs=None)
