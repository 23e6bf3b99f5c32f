import functools

import pytest
import torch
import torch.nn.functional as F
from subclass_zoo import Bare, Recording, Shifting, of, plain
from torch import nn
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from harness import needs_torch


def overridable(x, factor=2):
    if has_torch_function((x,)):
        return handle_torch_function(overridable, (x,), x, factor=factor)
    return x * factor


CALLS = {
    "functions and methods": lambda x, p: torch.add(x.sin(), p, alpha=2).sum(dim=0),
    "on the right": lambda x, p: (p.mul(x), p * x, torch.add(p, other=x), p[(x > 9).long(), :], p.clone().copy_(x)),
    "operators": lambda x, p: (1 - x, x**2, -x, x // 2, x > p, x[0], len(x)),
    "getters": lambda x, p: x.T * x.shape[0] * x.ndim + x.data.to(x.dtype),
    "python functions": lambda x, p: (F.softmax(x, 1), F.linear(p, x), torch.split(x, 1), x.norm(), F.tanh(x)),
    "functions that choose a function": lambda x, p: (F.max_pool1d(x, 2), torch.einsum("ij,jk", x, p)),
    "in a list": lambda x, p: torch.cat([p, x]),
    "named results": lambda x, p: (x.max(dim=1), torch.sort(x).indices),
    "aten": lambda x, p: (torch.ops.aten.sin(x), torch.ops.aten.add.Tensor(p, x)),
    "not dispatched": lambda x, p: (torch.as_tensor(x), torch.is_tensor(x), x.as_subclass(torch.Tensor) + 1),
    "unbound and partial": lambda x, p: (torch.Tensor.add(x, 1), functools.partial(torch.mul, x)(p)),
    "out": lambda x, p: torch.add(p, 1, out=x),
    "a user's own function": lambda x, p: overridable(x, 3),
    "layers": lambda x, p: nn.functional.layer_norm(nn.functional.gelu(x), (3,)),
}


@pytest.mark.parametrize("program", CALLS.values(), ids=CALLS)
def test_override_sees_exactly_eagers_calls(same_as_eager, program):
    def case(compile):
        x, p, run = of(Recording)(), plain(), compile(program)
        seen = []
        for _ in range(2):
            Recording.calls.clear()
            seen.append((run(x, p), list(Recording.calls)))
        return seen

    same_as_eager(case)


def test_dynamic_sizes_are_read_past_the_override(same_as_eager):
    def case(compile):
        inputs, run = (
            [of(Recording, rows, 4)() for rows in (3, 5, 6)],
            compile(lambda x: x.view(x.size(0) * 2, 2), dynamic=True),
        )
        seen = []
        for x in inputs:
            Recording.calls.clear()
            seen.append((run(x), list(Recording.calls)))
        return seen

    same_as_eager(case)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.inductor)])
def test_graph_does_not_fire_the_override_again(same_as_eager, backend):
    def case(compile):
        leaf = torch.randn(3, 3, requires_grad=True)
        y = compile(lambda x: torch.cos(x @ x).cos() * x)(leaf.as_subclass(Shifting))
        y.as_subclass(torch.Tensor).sum().backward()
        return y, leaf.grad

    same_as_eager(case, backend=backend)


class Tabled(torch.Tensor):
    handlers = {torch.sum: lambda x: x.mean(), torch.Tensor.sin: torch.cos, torch.Tensor.shape.__get__: lambda x: (9,)}
    untouched = frozenset((torch.Tensor.clone, F.relu))

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func in cls.handlers:
            return cls.handlers[func](*args)
        if func in cls.untouched or func == torch.Tensor.T.__get__ or "exp" in str(func):
            return torch._C._disabled_torch_function_impl(func, types, args, kwargs or {})
        if getattr(func, "__name__", "") == "__get__" and func.__self__.__name__ == "ndim":
            return 5
        return super().__torch_function__(func, types, args, kwargs)


def test_override_tells_functions_apart_in_every_way(same_result):
    def program(x):
        return torch.sum(x), x.sin(), x.shape, x.clone(), F.relu(x), x.T, x.exp(), x.ndim, x.dtype, x + 1

    same_result(program, of(Tabled))


class Further(Shifting):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(torch.sub if func is torch.add else func, types, args, kwargs)


class Duck:
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return args[0] * 2, type(args[0]).__name__


def test_most_derived_class_goes_first(same_result):
    same_result(lambda x, y: torch.add(x, y).cos(), of(Shifting), of(Further))


def test_object_that_is_no_tensor_takes_its_turn(same_result):
    same_result(lambda x, duck: torch.add(x, duck), of(Bare), Duck)


def test_unrelated_classes_raise_as_in_eager():
    with pytest.raises(TypeError):
        torch.compile(lambda x, y: torch.add(x.sin(), y), backend="eager")(of(Bare)(), of(Shifting)())


def test_dispatch_that_the_caller_turned_off_stays_off(same_as_eager):
    def case(compile):
        x, run = of(Shifting)(), compile(lambda x: x.cos())
        with torch._C.DisableTorchFunctionSubclass():
            quiet = run(x)
        return quiet, run(x)

    same_as_eager(case, graphs=2)


@pytest.mark.parametrize("function", [torch.cos, F.relu, torch.Tensor.cos], ids=["builtin", "python", "method"])
def test_torch_function_compiled_directly(same_result, function):
    same_result(function, of(Shifting), graphs=None, calls=2)


def test_compiled_function_called_from_an_override(same_as_eager):
    def case(compile):
        kernel = compile(lambda x: x.as_subclass(torch.Tensor).sin() * x.gain)

        class Delegating(torch.Tensor):
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                return kernel(*args) if func is torch.cos else super().__torch_function__(func, types, args, kwargs)

        x = of(Delegating, gain=2)()
        return torch.cos(x), compile(lambda x: torch.cos(x) + 1)(x)

    same_as_eager(case, graphs=2)


def test_override_compiled_as_its_own_frame_tells_getters_apart(same_as_eager):
    def untraceable(x):
        return x.shape, x.dtype, x.ndim, x.device

    torch._dynamo.eval_frame.skip_code(untraceable.__code__)
    same_as_eager(lambda compile: compile(lambda x: untraceable(x.cos()))(of(Shifting)()), graphs=None)


class Negating(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return -result if func is torch.cos else result


def with_and_without_a_mode(compile):
    x, run = of(Shifting)(), compile(lambda x: torch.cos(x))
    before = run(x)
    with Negating():
        within = run(x)
    return before, within


@needs_torch(2, 6, "Dynamo does not trace modes")
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_mode_goes_ahead_of_the_subclass(same_as_eager, backend):
    same_as_eager(with_and_without_a_mode, graphs=2, backend=backend)


def test_mode_is_right_on_every_release_where_breaks_are_allowed(same_as_eager):
    same_as_eager(with_and_without_a_mode, graphs=None)


def test_allow_in_graph_function_meets_the_subclass(same_result):
    @torch.compiler.allow_in_graph
    def scaled(x):
        return x.cos() * x.gain

    same_result(lambda x: scaled(x), of(Shifting, gain=3))


def test_override_that_recurses_for_ever_raises():
    class Endless(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    x = torch.ones(2).as_subclass(Endless)
    with pytest.raises(Exception, match=r"(?i)recursion"):
        torch.compile(lambda x: x.sin(), backend="eager", fullgraph=True)(x)


@needs_torch(2, 13, "Dynamo does not trace redispatch_function")
def test_redispatch_passes_one_level(same_result):
    class Inward(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = torch.overrides.redispatch_function(func, types, args, kwargs or {})
            return result + 1 if func in (torch.cos, torch.Tensor.softmax) else result

    same_result(lambda x: (torch.cos(x), F.softmax(x, 0)), of(Inward))


@needs_torch(2, 10, "there are no nested graph breaks")
def test_break_inside_an_override_with_nested_breaks(same_result):
    class Halting(torch.Tensor):
        def __init__(self, data):
            torch._dynamo.graph_break()
            self.ready = True

    with torch._dynamo.config.patch(nested_graph_breaks=True):
        same_result(lambda x: Halting(x + 1), plain, graphs=None)


def test_array_from_an_instance_stays_an_array(same_result):
    same_result(lambda x: torch.from_numpy(x.numpy() * 2), of(Bare))


class Forwarding(torch.Tensor):
    """Overrides what torch's Python functions read, as torchvision's tensors do."""

    shape = property(lambda self: torch.Tensor.size(self))
    dtype = property(lambda self: torch.Tensor.dtype.__get__(self))

    def __add__(self, other):
        return super().__add__(other)


def test_torchs_python_functions_trace_around_overrides(same_result):
    def program(x):
        rows = x.flatten(1)
        return (
            F.interpolate(x, scale_factor=2),
            F.batch_norm(x, None, None, training=True),
            F.group_norm(x, 1),
            F.pad(x, (1, 1)),
            F.max_pool2d(x, 2),
            F.adaptive_avg_pool2d(x, 1),
            F.normalize(rows),
            F.cross_entropy(rows, torch.zeros(2, dtype=torch.long)),
            F.mse_loss(x, x * 2),
            torch.norm(rows, dim=1),
            x.split(1),
            torch.einsum("ij,kj->ik", rows, rows),
        )

    same_result(program, of(Forwarding, 2, 3, 4, 4))


def test_class_that_turns_dispatch_off(same_result):
    class Silent(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

    same_result(lambda x: (x.t() @ x, x.add_(1)), of(Silent))


def test_handle_torch_function_does_not_look_into_lists(same_result):
    class Naming(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return cls.__name__, [kind.__name__ for kind in types]

    class Listed(Naming):
        pass

    def program(x, y, z):
        return handle_torch_function(overridable, ([y], x), x), z + 1

    same_result(program, of(Naming), of(Listed), plain)
