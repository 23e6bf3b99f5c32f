"""Eager's checkpoint runs its body a second time, and some programs can tell."""

import contextlib
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from harness import Compiler, assert_same, needs_torch


class Weight(nn.Parameter):
    pass


def normalised_layer():
    layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh())
    layers[0].weight = Weight(layers[0].weight.data)
    return layers


@pytest.mark.parametrize("reentrant", [False, True])
def test_running_statistics_are_updated_twice(same_as_eager, reentrant):
    def case(compile):
        layers, x = normalised_layer(), torch.randn(4, 3, requires_grad=True)
        compile(lambda x: checkpoint(layers, x, use_reentrant=reentrant))(x).sum().backward()
        return x.grad, dict(layers.named_buffers())

    same_as_eager(case, graphs=None)


def test_whole_graph_refuses_a_write_that_adds_up():
    def program(x, w, count):
        def body(x):
            count.add_(1)
            return (x @ w).sin()

        return checkpoint(body, x, use_reentrant=False)

    with pytest.raises(Exception, match="written within `checkpoint`"):
        Compiler()(program)(torch.randn(3, 3), Weight(torch.randn(3, 3)), torch.zeros(()))


def test_write_to_a_value_of_the_body_is_one_graph(same_result):
    def program(x, w):
        return checkpoint(lambda x: (x @ w).relu_(), x, use_reentrant=False)

    same_result(program, lambda: torch.randn(3, 3), lambda: Weight(torch.randn(3, 3)))


def test_whole_graph_refuses_to_train_what_a_reentrant_checkpoint_leaves_out():
    def program(x, w):
        return checkpoint(lambda x: x @ w, x, use_reentrant=True)

    with pytest.raises(Exception, match="Pass use_reentrant=False"):
        Compiler()(program)(torch.randn(3, 3), Weight(torch.randn(3, 3)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_attribute_that_the_body_reads_must_stay_until_backward(reentrant):
    x, w = torch.randn(3, 3, requires_grad=True), Weight(torch.randn(3, 3))
    w.scale = 2
    run = Compiler()(lambda x: checkpoint(lambda x: (x @ w * w.scale).sin(), x, use_reentrant=reentrant))
    run(x).sum().backward()
    loss = run(x).sum()
    w.scale = 3
    with pytest.raises(RuntimeError, match="`scale` of a Weight changed between"):
        loss.backward()


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.scale, self.settings = Weight(torch.randn(3, 3)), 2, {"shift": 0.5}
        self.step, self.mask, self.table = 0, None, torch.arange(3.0)

    def body(self, x):
        x = x + self.table[: len(x)] * (1 if self.step < 10 else 2)
        x = x if self.mask is None else x * self.mask
        return (x @ self.weight * self.scale + self.settings["shift"] * (1 if self.training else 2)).sin()

    def forward(self, x):
        return checkpoint(self.body, x * self.scale, use_reentrant=False)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("scale", lambda layer: setattr(layer, "scale", 3)),
        ("shift", lambda layer: layer.settings.update(shift=1.5)),
        ("training", nn.Module.eval),
        ("step", lambda layer: setattr(layer, "step", 10)),
        ("mask", lambda layer: setattr(layer, "mask", torch.zeros(3))),
        ("table", lambda layer: setattr(layer, "table", torch.zeros(3))),
        ("table", lambda layer: setattr(layer, "table", torch.arange(6.0) / 2)),
    ],
)
def test_setting_of_a_module_that_the_body_reads_must_stay_until_backward(name, change):
    layer, x = Scaled(), torch.randn(3, 3)
    run = Compiler()(layer)
    run(x).sum().backward()
    loss = run(x).sum()
    change(layer)
    with pytest.raises(RuntimeError, match=f"`{name}`, which a backward reads, changed between"):
        loss.backward()


def test_setting_may_change_where_the_body_cannot_tell(same_as_eager):
    def case(compile):
        layer, x = Scaled(), torch.randn(3, 3)
        run = compile(layer)
        loss = run(x).sum()
        layer.eval().train()
        layer.step, layer.table = 1, torch.arange(6.0)
        loss.backward()
        layer.scale = 3
        run(x).sum().backward()
        return layer.weight.grad

    same_as_eager(case, graphs=None)


def test_whole_graph_refuses_to_change_a_setting_after_the_body_has_read_it():
    layer = Scaled()

    def program(x):
        y = layer(x)
        layer.scale = 5
        return y

    with pytest.raises(Exception, match="`scale` changes after a checkpoint has read it"):
        Compiler()(program)(torch.randn(3, 3))


def test_reentrant_body_may_spare_itself_a_function(same_result):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * 2

    def double(x):
        return Double.apply(x) if torch.is_grad_enabled() else x * 2

    def program(x, w):
        return checkpoint(lambda x: double(x @ w), x, use_reentrant=True)

    same_result(program, lambda: torch.randn(3, 3, requires_grad=True), lambda: Weight(torch.randn(3, 3)))


def test_setting_that_the_compiled_code_puts_back_is_one_graph(same_as_eager):
    def case(compile):
        layer = Scaled()

        def program(x):
            y = layer(x)
            layer.scale = 5
            y = y * layer.scale
            layer.scale = 2
            return y

        compile(program)(torch.randn(3, 3)).sum().backward()
        return layer.weight.grad

    same_as_eager(case)


@needs_torch(2, 10, "Dynamo traces `functional_call` in a checkpoint")
def test_body_may_swap_the_weights_of_a_module(same_result):
    layer = nn.Linear(3, 3, bias=False)

    def program(x, w):
        return checkpoint(lambda x: torch.func.functional_call(layer, {"weight": w}, (x,)), x, use_reentrant=False)

    same_result(program, lambda: torch.randn(3, 3), lambda: Weight(torch.randn(3, 3)))


def test_counter_and_cache_of_the_compiled_code_may_move_between_two_calls(same_as_eager):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.step, self.length = Weight(torch.randn(3, 3)), 0, 0

        def body(self, x):
            if x.size(0) > self.length:
                raise ValueError("too long")
            return (x @ self.weight * (1 if self.step < 1000 else 2)).sin()

        def forward(self, x):
            self.step, self.length = self.step + 1, max(self.length, x.size(0))
            return checkpoint(self.body, x, use_reentrant=False)

    def case(compile):
        run = compile(layer := Layer())
        for rows in (4, 6):
            (run(torch.randn(rows - 1, 3)).sum() + run(torch.randn(rows, 3)).sum()).backward()
        return layer.weight.grad

    same_as_eager(case, graphs=None)


def test_instance_that_a_second_call_has_replaced_is_noticed():
    layer = Scaled()

    def program(x):
        layer.mask = x.mean(0)
        return layer(x)

    run = Compiler()(program)
    first, second = (run(torch.randn(3, 3).as_subclass(Image)) for _ in range(2))
    with pytest.raises(RuntimeError, match="`mask`, which a backward reads, changed between"):
        (first + second).sum().backward()


def test_body_that_calls_random_draws_twice(same_as_eager):
    def case(compile):
        random.seed(0)
        w = Weight(torch.randn(3, 3))
        run = compile(lambda x: checkpoint(lambda x: (x @ w * random.random()).sin(), x, use_reentrant=False))
        run(torch.randn(3, 3)).sum().backward()
        return w.grad

    same_as_eager(case, graphs=None)


def test_counter_may_move_after_the_body_until_it_crosses_the_bound():
    def case(compile, start=0):
        layer = Scaled()
        layer.step = start

        def program(x):
            y = layer(x)
            layer.step += 1
            return y

        run = compile(program)
        for _ in range(3):
            run(torch.randn(3, 3)).sum().backward()
        return layer.weight.grad

    with pytest.raises(Exception, match="`step` changes after a checkpoint has read it"):
        case(Compiler(), start=7)
    torch._dynamo.reset()
    torch.manual_seed(0)
    compiled = case(Compiler())
    torch.manual_seed(0)
    assert_same(compiled, case(lambda program: program))


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)[0]


def attention(dropout):
    return lambda x: nn.functional.scaled_dot_product_attention(*[x[None, None]] * 3, None, dropout)


@pytest.mark.parametrize(
    ("body", "draws"),
    [
        (nn.Dropout(0.5), True),
        (nn.Dropout(0.0), False),
        (nn.Dropout(0.5).eval(), False),
        (SelfAttention(4, 2, dropout=0.5), True),
        (SelfAttention(4, 2), False),
        (attention(0.5), True),
        (attention(0.0), False),
        (nn.RReLU().eval(), False),
        (lambda x: x * torch.empty(4).uniform_(), True),
    ],
)
def test_whole_graph_refuses_to_lose_the_generator_only_where_the_body_draws(body, draws):
    run = Compiler("eager")(
        lambda x, w: checkpoint(lambda h: body(h), x @ w, use_reentrant=False, preserve_rng_state=False)
    )
    with pytest.raises(Exception, match="Leave `preserve_rng_state` on") if draws else contextlib.nullcontext():
        assert run(torch.randn(4, 4), Weight(torch.randn(4, 4))).requires_grad


class Image(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs or {})


def test_override_that_passes_on_the_settings_of_a_layer_leaves_a_checkpoint_whole():
    softmax, compile = nn.Softmax(dim=-1), Compiler(fullgraph=False)
    run = compile(lambda x: checkpoint(lambda h: softmax(h), x + 1, use_reentrant=False) * 2)
    run(torch.randn(3, 3, requires_grad=True).as_subclass(Image)).sum().backward()
    assert len(compile.graphs) == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_backward_raises_where_the_class_of_the_labels_turns_an_override_off(reentrant):
    class Doubled(nn.Parameter):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                return func(args[0], args[1] * 2) if func is torch.mm else func(*args, **(kwargs or {}))

    w = Doubled(torch.randn(3, 3))
    run = Compiler()(lambda x: checkpoint(lambda x: torch.mm(x, w).sin(), x, use_reentrant=reentrant))
    run(torch.randn(3, 3, requires_grad=True)).sum().backward()
    loss = (run(torch.randn(3, 3, requires_grad=True)) - torch.ones(3).as_subclass(Image)).sum()
    with pytest.raises(RuntimeError, match="as the loss is of a subclass"):
        loss.backward()


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_backward_raises_for_a_weight_of_a_reentrant_checkpoint_that_is_thawed(name):
    layer, x = nn.Linear(3, 3), torch.randn(3, 3, requires_grad=True)
    layer.weight = Weight(layer.weight.data)
    layer.requires_grad_(False)
    run = Compiler()(lambda x: checkpoint(lambda x: (x @ layer.weight + layer.bias).sin(), x, use_reentrant=True))
    run(x).sum().backward()
    loss = run(x).sum()
    getattr(layer, name).requires_grad_()
    with pytest.raises(RuntimeError, match="`requires_grad` of a weight in a reentrant checkpoint changed"):
        loss.backward()


@pytest.mark.parametrize("method", ["register_hook", "register_post_accumulate_grad_hook"])
def test_hook_of_a_weight_in_and_beside_a_reentrant_checkpoint_runs_twice(same_as_eager, method):
    def case(compile):
        w, calls = Weight(torch.randn(3)), []
        getattr(w, method)(lambda _: calls.append(1))
        run = compile(lambda x: checkpoint(lambda x: x * w, x, use_reentrant=True) * w)
        run(torch.randn(3, requires_grad=True)).sum().backward()
        return calls

    same_as_eager(case, graphs=None)
    torch._dynamo.reset()
    with pytest.raises(Exception, match="runs the hook twice"):
        case(Compiler())


@pytest.mark.parametrize("is_saved", [False, True])
def test_loss_may_turn_off_an_override_whose_result_the_body_does_not_save(is_saved):
    class Shifted(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs or {})
            return result + 1 if func is torch.Tensor.sin else result

    run = Compiler()(lambda x: checkpoint(lambda x: x.sin().cos() if is_saved else x.sin(), x, use_reentrant=False))
    leaf = torch.randn(3, requires_grad=True)
    with pytest.raises(RuntimeError, match="as the loss is of a subclass") if is_saved else contextlib.nullcontext():
        run(leaf.as_subclass(Shifted)).sum().backward()
        assert_same(leaf.grad, leaf.detach().cos())


@pytest.mark.parametrize("shape", [(1,), ()])
def test_backward_raises_for_a_table_that_has_shrunk(shape):
    holder, w = nn.Module(), Weight(torch.randn(3))
    holder.table = torch.randn(3)
    run = Compiler()(lambda x: checkpoint(lambda x: (x * w + holder.table).sin(), x, use_reentrant=False))
    loss = run(torch.randn(3)).sum()
    holder.table = torch.randn(shape)
    with pytest.raises(RuntimeError, match="`table`, which a backward reads, changed"):
        loss.backward()


def test_override_of_a_frozen_weight_that_a_later_step_saves_must_fire_again():
    class Halving(torch.nn.Parameter):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs or {})
            return result / 2 if func is torch.Tensor.mul else result

    def program(x, w):
        return checkpoint(lambda w: (w * w + x).sin(), w, use_reentrant=False).sum()

    x, w, compiled = torch.ones(3, requires_grad=True), Halving(torch.ones(3), False), Compiler()(program)
    compiled(x, w).backward()
    torch.testing.assert_close(x.grad, torch.full((3,), 1.5).cos())
    with pytest.raises(RuntimeError, match="`__torch_function__` is off in this backward pass"):
        compiled(x, w).as_subclass(Halving).backward()


def test_reentrant_checkpoint_recomputes_without_the_class_that_detach_drops(same_as_eager):
    class Transposing(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        def __matmul__(self, other):
            return super().__matmul__(other.t())

    def case(compile):
        w = torch.Tensor._make_subclass(Transposing, torch.randn(3, 3), True)
        compile(lambda w: checkpoint(lambda x: x @ w, w, use_reentrant=True))(w).sum().backward()
        return w.grad

    same_as_eager(case, graphs=None)
