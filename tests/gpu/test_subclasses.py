import runpy
import warnings

import pytest
import torch
from subclass_zoo import Bare, Recording, Shifting, Weight
from torch import nn
from torch.utils.checkpoint import checkpoint

from harness import ROOT


def random(*shape):
    return torch.randn(shape or (8, 8), device="cuda")


class Doubling(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        return result * 2 if func is nn.functional.linear else result


def trainer(model, forward):
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0.01)

    def step():
        optimizer.zero_grad()
        loss = forward(random()).float().square().mean()
        loss.backward()
        optimizer.step()
        return loss, [(weight, weight.grad) for weight in model.parameters()]

    return step


def network(make_weight):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).cuda()
    for layer in model[::2]:
        layer.weight = make_weight(layer.weight.detach())
    return model


@pytest.mark.parametrize("cls", [Weight, Doubling])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_subclass_weights_train(same_as_eager, cls, checkpointed, replays, captures):
    def case(compile):
        model = network(cls)
        return trainer(model, compile((lambda x: checkpoint(model, x, use_reentrant=False)) if checkpointed else model))

    same_as_eager(case)
    assert bool(replays) == captures


def test_autocast(same_as_eager):
    def case(compile):
        model = network(Doubling)
        compiled = torch.autocast("cuda", torch.bfloat16)(compile(model))
        return lambda: compiled(random())

    same_as_eager(case)


def test_replaced_weight_is_noticed(same_as_eager):
    def case(compile):
        model = network(Doubling)
        compiled = torch.no_grad()(compile(model))

        def step():
            model[0].weight = Doubling(random())
            return compiled(random())

        return step

    same_as_eager(case)


def test_overrides_fire_on_every_call_and_results_keep_their_class(same_as_eager):
    def case(compile):
        compiled = compile(lambda x, y: (x.cos() * 2, y.sin()))

        def step():
            x, y = random().as_subclass(Shifting), random().as_subclass(Recording)
            Recording.calls.clear()
            return compiled(x, y), list(Recording.calls)

        return step

    same_as_eager(case)


def test_moves_keep_the_class_and_a_move_to_the_same_device_keeps_the_object(same_as_eager):
    def program(on_host, on_device):
        return on_host.cuda(), on_host.to(on_device), on_device.cpu(), on_device.cuda(), on_device.to("cuda:0")

    def case(compile):
        compiled = compile(program)

        def step():
            arguments = torch.randn(3).as_subclass(Bare), random(3).as_subclass(Bare)
            arguments[1].label = "kept"
            return arguments, compiled(*arguments)

        return step

    same_as_eager(case)


def test_gradient_comes_back_from_the_host(same_as_eager):
    def case(compile):
        compiled = compile(lambda x: x.sin().cpu().cos().to(0).sum())

        def step():
            x = random().as_subclass(Shifting).requires_grad_()
            return torch.autograd.grad(compiled(x), x)

        return step

    same_as_eager(case)


def test_each_device_has_a_graph_of_its_own(same_as_eager):
    def case(compile):
        compiled = compile(lambda x: (x.cos(), x.is_cuda))
        return lambda: [compiled(x.as_subclass(Shifting)) for x in (torch.randn(8, 8), random())]

    same_as_eager(case, graphs=2)


@pytest.mark.parametrize(
    ("example", "factory", "trains"), [("packed_int4", "quantize", False), ("trainable_split", "split", True)]
)
def test_traceable_tensors_move_to_the_gpu_and_train(same_as_eager, example, factory, trains, replays, captures):
    convert = runpy.run_path(ROOT / "examples" / f"{example}.py")[factory]

    def case(compile):
        model = network(lambda weight: nn.Parameter(convert(weight.cpu()), requires_grad=trains)).cuda()
        return trainer(model, compile(model))

    same_as_eager(case)
    assert bool(replays) == captures


def test_output_is_emitted_on_every_call(same_as_eager, capsys):
    def program(x):
        x = x.cos()
        print(f"mean {x.mean().item():.3f}", x.argmax())
        warnings.warn("late", stacklevel=1)
        return x + 1

    def case(compile):
        compiled = compile(program)

        def step():
            with pytest.warns(UserWarning, match="late"):
                return compiled(random()), capsys.readouterr().out

        return step

    same_as_eager(case)
