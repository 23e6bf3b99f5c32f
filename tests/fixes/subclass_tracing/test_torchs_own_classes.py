"""The subclasses that torch tests itself with, compiled as if a user had written them."""

import importlib.util
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from harness import Compiler, assert_same_picture, describe


def load_as_a_users_module(name):
    """We leave classes from `torch` alone, so the module's source is run again under another name."""
    origin = importlib.util.find_spec(f"torch.testing._internal.{name}").origin
    spec = importlib.util.spec_from_loader(f"users_{name}", loader=None)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with open(origin, encoding="utf-8") as file:
        source = file.read().replace("torch.testing._internal.logging_tensor", "users_logging_tensor")
    # Dynamo also decides by the name of a function's file whether it is torch's own.
    exec(compile(source, f"{spec.name}.py", "exec"), vars(module))
    return module


load_as_a_users_module("logging_tensor")
CLASSES = load_as_a_users_module("common_subclass")
MAKERS = {cls.__name__: info.create_fn for cls, info in CLASSES.subclass_db.items() if cls is not torch.Tensor}
MAKERS["DiagTensorBelow"] = lambda shape: CLASSES.DiagTensorBelow(torch.randn(shape[0]))
if hasattr(CLASSES, "SubclassWithTensorFactory"):
    MAKERS["SubclassWithTensorFactory"] = lambda shape: CLASSES.SubclassWithTensorFactory(torch.randn(shape))


def arithmetic(compile, make):
    return compile(lambda x: (x * 2 + 1).sin())(make())


def with_a_plain_tensor(compile, make):
    return compile(lambda x, y: (y @ x, x - y))(make(), torch.randn(3, 3))


def two_instances(compile, make):
    return compile(lambda x, y: torch.cat([x + y, x * y]))(make(), make())


def views(compile, make):
    return compile(lambda x: (x.transpose(0, 1), x[0], x.detach()))(make())


def class_and_sizes(compile, make):
    return compile(lambda x: (type(x + 1).__name__, x.shape[0], x.dim(), sorted(vars(x))))(make())


def second_call_with_another_instance(compile, make):
    function = compile(lambda x: x.abs().sum())
    return function(make()), function(make())


def across_a_graph_break(compile, make):
    def program(x):
        y = x * 2
        torch._dynamo.graph_break()
        return y + x

    return compile(program)(make())


def in_place(compile, make):
    x = make()
    return compile(lambda x: x.mul_(2))(x), x


def in_place_on_a_plain_tensor(compile, make):
    total = torch.ones(3, 3)
    compile(lambda total, x: total.add_(x))(total, make())
    return total


def backward(compile, make):
    x = make().requires_grad_()
    loss = compile(lambda x: (x * x).sum())(x)
    loss.backward()
    return loss, x.grad


def backward_to_a_plain_tensor(compile, make):
    x = torch.randn(3, 3, requires_grad=True)
    compile(lambda x, weight: F.linear(x, weight).sum())(x, make()).backward()
    return x.grad


def as_a_parameter(compile, make):
    layer = nn.Linear(3, 3)
    layer.weight = nn.Parameter(make())
    result = compile(layer)(torch.randn(3, 3))
    result.sum().backward()
    return result, layer.weight, layer.weight.grad, layer.bias.grad


def training_steps(compile, make):
    weight = nn.Parameter(make())

    @torch.no_grad()
    def update():
        weight.sub_(0.1 if weight.grad is None else weight.grad * 0.1)  # RedispatchTensor detaches its results.
        weight.grad = None

    loss, update = compile(lambda x: (x * weight).sum()), compile(update)
    for _ in range(2):
        loss(torch.randn(3, 3)).backward()
        update()
    return weight


PROGRAMS = [
    arithmetic,
    with_a_plain_tensor,
    two_instances,
    views,
    class_and_sizes,
    second_call_with_another_instance,
    across_a_graph_break,
    in_place,
    in_place_on_a_plain_tensor,
    backward,
    backward_to_a_plain_tensor,
    as_a_parameter,
    training_steps,
]


def without_capsules(picture):
    """Torch caches the sizes of some wrappers in their attributes, at a time that depends on who first asks."""
    if isinstance(picture, dict):
        return {key: without_capsules(item) for key, item in picture.items() if "_capsule" not in key}
    return [without_capsules(item) for item in picture] if isinstance(picture, list) else picture


def case(name):
    """Wrappers take about a second a program, so CI leaves them out."""
    is_wrapper = getattr(CLASSES, name).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return pytest.param(name, marks=[pytest.mark.slow] if is_wrapper else [])


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
@pytest.mark.parametrize("name", [case(name) for name in MAKERS])
def test_class_behaves_as_in_eager(name, program, request):
    def run(compile):
        torch.manual_seed(0)
        return without_capsules(describe(program(compile, lambda: MAKERS[name]((3, 3)))))

    eager = run(lambda function: function)
    assert_same_picture(run(Compiler(request.config.getoption("--backend"), fullgraph=False)), eager)
