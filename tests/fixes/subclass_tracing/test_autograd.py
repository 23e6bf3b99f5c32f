import pytest
import torch
from subclass_zoo import Bare, Recording, Reversed, Shifting, Weight, of, plain, weight
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from harness import needs_torch


class ScaledProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.w = w
        ctx.save_for_backward(x)
        return x @ w * w.scale

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.w.t() * ctx.w.scale, ctx.saved_tensors[0].t() @ grad * ctx.w.scale


class Labelled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x.cos()
        y.label = "out"
        return y, x.as_subclass(torch.Tensor) * 2

    @staticmethod
    def backward(ctx, first, second):
        return first + second * 3


def trained(program, cls=Shifting):
    def case(compile):
        leaf, w = torch.randn(3, 3, requires_grad=True), Weight(torch.randn(3, 3), scale=0.5)
        y = compile(program)(leaf.as_subclass(cls), w)
        sum(part.as_subclass(torch.Tensor).sum() for part in (y if isinstance(y, tuple) else [y])).backward()
        return y, leaf.grad, w.grad

    return case


def test_autograd_function_sees_the_instance_both_ways(same_as_eager):
    same_as_eager(trained(lambda x, w: ScaledProduct.apply(x, w), cls=torch.Tensor))


def test_autograd_function_returns_class_and_attributes(same_as_eager):
    same_as_eager(trained(lambda x, w: Labelled.apply(x)))


def test_autograd_function_that_returns_its_input(same_as_eager):
    same_as_eager(trained(lambda x, w: (Reversed.apply(x) * w, x * 3), cls=Bare))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_returns_class_and_attributes(same_as_eager, reentrant):
    def program(x, w):
        def block(x):
            y = (x @ w * w.scale).cos()
            y.label = w.scale
            return y

        y = checkpoint(block, x, use_reentrant=reentrant)
        return y, y.cos()

    same_as_eager(trained(program))


def test_instance_first_met_inside_a_checkpoint_is_one_object(same_as_eager):
    def case(compile):
        layer = nn.Linear(3, 3)
        layer.weight = w = Weight(layer.weight.data, scale=2)

        def program(x):
            y = checkpoint(layer, x, use_reentrant=False)
            layer.weight.uses = 1
            return y * w.scale + w.uses

        y = compile(program)(plain())
        y.sum().backward()
        return y, w, w.grad

    same_as_eager(case)


def test_write_from_inside_a_checkpoint_is_not_lost(same_result):
    def program(x):
        y = x + 1

        def block(z):
            y.visited = True
            return z.sin()

        return checkpoint(block, y, use_reentrant=False), y

    same_result(program, of(Bare), graphs=None)


def test_tensor_attribute_made_inside_a_checkpoint_is_right(same_as_eager):
    def block(x):
        y = x.cos()
        y.total = x.as_subclass(torch.Tensor).detach().sum()
        return y

    same_as_eager(trained(lambda x, w: checkpoint(block, x, use_reentrant=False)), graphs=None)


def test_data_assignment_changes_storage_and_keeps_the_object(same_as_eager):
    def program(x, p):
        old = x.view(9)
        x.data = p
        x.add_(1)
        return old + 0, x * 1

    def case(compile):
        x, p = of(Bare, note=1)(), torch.ones(2, dtype=torch.int8)
        return compile(program)(x, p), x, p, x.data_ptr() == p.data_ptr()

    same_as_eager(case)


def test_gradient_reaches_a_weight_whose_data_was_assigned(same_as_eager):
    def program(x, w):
        w.data = w.data.clamp(-0.5, 0.5)
        return (x * w).square().sum()

    def case(compile):
        w, run = weight()(), compile(program)
        for _ in range(2):
            run(plain(), w).backward()
        return w, w.grad, w.is_leaf

    same_as_eager(case)


def test_grad_is_read_and_written(same_as_eager):
    def step(w):
        with torch.no_grad():
            w -= w.grad * w.scale
        w.grad = None

    def case(compile):
        w = weight(scale=0.1)()
        w.grad = plain()
        compile(step)(w)
        return w, w.grad

    same_as_eager(case)


@pytest.mark.parametrize("optimiser", [torch.optim.SGD, torch.optim.Adam])
def test_compiled_optimiser_step(same_as_eager, optimiser):
    def case(compile):
        w = weight()()
        steps = optimiser([w], lr=0.1)
        step = compile(lambda: steps.step())
        for _ in range(2):
            w.grad = plain()
            step()
        return w

    same_as_eager(case, graphs=None)


@needs_torch(2, 5, "AOTAutograd records no history in a call under no_grad, for plain tensors either")
def test_grad_enabled_inside_a_call_without_grad(same_as_eager):
    def program(x):
        with torch.enable_grad():
            return x.cos()

    def case(compile):
        leaf = torch.randn(3, requires_grad=True)
        x = leaf.as_subclass(Shifting)
        with torch.no_grad():
            y = compile(program)(x)
        y.sum().backward()
        return leaf.grad

    same_as_eager(case)


def test_hook_registered_in_the_graph_fires(same_as_eager):
    def program(w):
        w.register_hook(lambda grad: grad * 2)
        return w.sum()

    def case(compile):
        w = weight()()
        compile(program)(w).backward()
        return w.grad

    same_as_eager(case)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.unsqueeze_(0),
        lambda x: x.requires_grad_(),
        lambda x: x.t_(),
        lambda x: torch.ops.aten.t_(x),
        lambda x: x.resize_(2),
    ],
)
def test_change_to_an_input_object_is_never_lost(same_result, change):
    same_result(lambda x: change(x).cos(), of(Shifting, 2, 3), graphs=None)


def test_inputs_that_overlap_see_each_others_writes(same_as_eager):
    def program(x, row, w):
        row.mul_(2)
        return x.cos() * w

    def case(compile):
        x = torch.Tensor._make_subclass(Shifting, plain())
        return compile(program)(x, x[0], weight()()), x

    same_as_eager(case)


def test_cond_with_a_weight(same_result):
    def program(x, w):
        return torch.cond(x.sum() > 0, lambda x, w: x @ w, lambda x, w: x - w, (x, w))

    same_result(program, plain, weight(requires_grad=False))


def test_gradient_that_is_itself_an_instance(same_as_eager):
    def case(compile):
        leaf = torch.randn(3, requires_grad=True)
        y = compile(lambda x: x.cos() * 2)(leaf.as_subclass(Shifting))
        y.backward(torch.ones_like(y))
        return leaf.grad

    same_as_eager(case)


def test_attribute_that_two_weights_share_inside_autograd_functions(same_as_eager):
    def case(compile):
        scale, x = torch.rand(3), torch.randn(3, 3, requires_grad=True)
        first, second = weight(scale=scale)(), weight(scale=scale)()
        compile(lambda x: ScaledProduct.apply(ScaledProduct.apply(x, first), second))(x).sum().backward()
        return x.grad, first.grad

    same_as_eager(case)


def test_weight_stays_the_same_key_after_its_data_is_assigned(same_result):
    def program(w):
        steps, seen = {w: 1}, {w}
        w.data = w.data - 1
        steps[w] = steps.get(w, 0) + 1
        return w * steps[w], len(steps), w in seen

    same_result(program, weight(requires_grad=False))


def test_weight_first_met_inside_a_transform(same_as_eager):
    def case(compile):
        w = weight(scale=2)()
        return compile(lambda x: torch.vmap(lambda row: row @ w * w.scale)(x))(plain())

    same_as_eager(case)


def test_instance_given_to_a_transform(same_result):
    same_result(lambda x: torch.vmap(lambda row: row * 2)(x), of(Bare))


def test_cond_on_an_instance_does_not_raise():
    x = of(Bare)()
    assert torch.equal(torch.cond(torch.tensor(True), lambda x: x + 1, lambda x: x - 1, (x,)), x + 1)


@needs_torch(2, 8, "there is no nested_compile_region")
def test_nested_region_sees_each_weights_attributes(same_as_eager):
    def case(compile):
        block = torch.compiler.nested_compile_region(lambda x, w: x @ w * w.scale)
        first, second = weight(scale=2)(), weight(scale=3)()
        return compile(lambda x: block(block(x, first), second))(plain())

    same_as_eager(case)


@needs_torch(2, 8, "there is no nested_compile_region")
def test_override_fires_within_a_nested_region(same_result):
    block = torch.compiler.nested_compile_region(lambda x: x.cos())
    same_result(lambda x, y: (block(x), block(y)), plain, of(Shifting))


@needs_torch(2, 12, "a nested region is always traced anew")
@pytest.mark.parametrize("options", [{}, {"reuse_hash_fn": lambda *_: 0}])
@pytest.mark.parametrize("first", [nn.Parameter, Weight])
def test_nested_region_is_not_reused_for_a_weight_of_another_class(same_as_eager, options, first):
    class Doubled(nn.Parameter):
        def t(self):
            return super().t() * 2

    class Layer(nn.Module):
        def __init__(self, cls):
            super().__init__()
            self.weight = cls(plain())

        @torch.compiler.nested_compile_region(**options)
        def forward(self, x):
            return x @ self.weight.t()

    same_as_eager(lambda compile: compile(nn.Sequential(Layer(first), Layer(Doubled)))(plain().requires_grad_()))


@needs_torch(2, 6, "compiled autograd is switched on in another way")
def test_compiled_autograd_with_a_subclass_weight():
    w, x = weight()(), plain()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        (x * w).sum().backward()
    assert torch.equal(w.grad, x)


def test_function_that_saves_a_view_while_an_override_has_side_effects(same_as_eager):
    class Squared(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.as_subclass(torch.Tensor))
            return x.square()

        @staticmethod
        def backward(ctx, grad):
            return grad * 2 * ctx.saved_tensors[0]

    same_as_eager(trained(lambda x, w: Squared.apply(x), cls=Recording), graphs=None)


@pytest.mark.parametrize(
    "first", [lambda x: checkpoint(torch.sin, x, use_reentrant=False), lambda x: Labelled.apply(x)[0]]
)
def test_result_of_one_body_keeps_its_history_when_the_next_returns_it(same_as_eager, first):
    def program(x, w):
        y = first(x)
        return Reversed.apply(y) + y * 3

    same_as_eager(trained(program, cls=Bare))


def test_forward_mode_tangent_of_an_input_is_kept(same_as_eager):
    def case(compile):
        w = plain().requires_grad_()
        with forward_ad.dual_level():
            x = forward_ad.make_dual(plain(), plain()).as_subclass(Bare)
            return forward_ad.unpack_dual(compile(lambda x: x.sin() * w)(x)).tangent

    same_as_eager(case, graphs=None)


def test_leaf_that_was_sliced_under_no_grad_gets_its_gradient(same_as_eager):
    def case(compile):
        with torch.no_grad():
            leaf = plain()[1:]
        compile(lambda x: x.t().as_subclass(Bare))(leaf.requires_grad_()).sum().backward()
        return leaf.grad

    same_as_eager(case, backend="eager")
