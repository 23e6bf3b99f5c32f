import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from subclass_zoo import Bare, Shifting, Weight, of, plain
from torch import nn


class Folded(Weight):
    """Stores the weight without its scale, which only `linear` puts back."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if func is F.linear:
                return func(args[0], args[1] * args[1].scale, *args[2:])
            return func(*args, **(kwargs or {}))


@pytest.fixture(params=[True, False], ids=["inlined", "specialised"], autouse=True)
def either_way_of_tracing_modules(request):
    with torch._dynamo.config.patch(inline_inbuilt_nn_modules=request.param):
        yield


def stack(cls):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.ReLU(), nn.Linear(3, 3))
    for layer in (model[0], model[3]):
        layer.weight = cls(layer.weight.data, scale=3.0)
    return model


@pytest.mark.parametrize("cls", [Weight, Folded])
def test_builtin_layers_train_with_subclass_weights(same_as_eager, cls):
    def case(compile):
        model = stack(cls)
        run, optimiser = compile(model), torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            optimiser.zero_grad()
            run(plain()).square().sum().backward()
            optimiser.step()
        return model[0].weight, model[3].weight.grad, model[1].running_mean

    same_as_eager(case)


def test_subclass_input_passes_through_builtin_layers(same_as_eager):
    def case(compile):
        model = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3), nn.GELU(), nn.Flatten(0))
        return compile(lambda x: model(x).cos())(of(Shifting)())

    same_as_eager(case)


def test_replaced_weight_and_attribute_are_noticed(same_as_eager):
    def case(compile):
        model, x = stack(Folded).eval(), plain()
        run = compile(model)
        results = [run(x), run(x), run(x)]
        model[0].weight.scale = 2.0
        results.append(run(x))
        model[3].weight = Folded(plain(), scale=3.0)
        return results, run(x)

    same_as_eager(case, graphs=None)


def test_tied_weight_and_subclass_buffer(same_as_eager):
    def case(compile):
        model = stack(Folded)
        model[3].weight = model[0].weight
        model[1].running_var = model[1].running_var.as_subclass(Bare)
        y = compile(model)(plain())
        y.square().sum().backward()
        return y, model[0].weight.grad, model[1].running_var

    same_as_eager(case)


def test_weight_with_a_static_address(same_as_eager):
    def case(compile):
        w = Folded(plain(), scale=2.0)
        torch._dynamo.mark_static_address(w)
        compile(lambda x: F.linear(x, w))(plain()).sum().backward()
        return w.grad

    same_as_eager(case)


@pytest.mark.inductor
def test_frozen_weights(same_as_eager):
    def case(compile):
        with torch.no_grad(), torch._inductor.config.patch(freezing=True):
            return compile(stack(Folded).eval())(plain())

    same_as_eager(case, backend="inductor")


def test_weight_that_refuses_new_attributes(same_as_eager):
    class Frozen(nn.Parameter):
        def __setattr__(self, name, value):
            raise AttributeError(name)

    def case(compile):
        layer = nn.Linear(3, 3)
        layer.weight = Frozen(plain())
        return compile(lambda x: layer(x))(plain())

    same_as_eager(case)
