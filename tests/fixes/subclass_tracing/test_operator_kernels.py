"""What the kernel of a custom operator is given, however indirectly it asks, and the errors of torch's own kernels."""

import types

import pytest
import torch

from harness import Compiler, assert_same

helpers = types.ModuleType("helpers")
exec("def dequantise(w): return w * getattr(w, 'scale', 1.0)", vars(helpers))


class Scaled(torch.nn.Parameter):
    pass


class Marked(torch.Tensor):
    pass


@torch.library.custom_op("operator_kernels::product", mutates_args=())
def product(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return x * helpers.dequantise(w)


def keep_scale(ctx, inputs, output):
    ctx.scale = 2.0


product.register_fake(lambda x, w: torch.empty_like(x))
product.register_autograd(lambda ctx, grad: (grad * ctx.scale, None), setup_context=keep_scale)


def weight(values):
    w = Scaled(values, False)
    w.scale = 3.0
    return w


def merged(x, w):
    w.data += x
    return product(x, w)


def rescaled(x, w):
    w.scale = 5.0
    return product(x, w)


@pytest.mark.parametrize("program", [lambda x, w: product(x, weight(x * 2)), merged, rescaled])
def test_kernel_that_asks_through_another_module_gets_the_object(same_as_eager, program):
    same_as_eager(lambda compile: compile(program)(torch.ones(2), weight(torch.ones(2))), graphs=None)


def test_attribute_of_the_context_is_not_taken_for_the_weights(same_as_eager):
    def case(compile):
        x = torch.ones(2, requires_grad=True)
        compile(lambda x, w: product(x, w))(x, weight(torch.ones(2))).sum().backward()
        return x.grad

    same_as_eager(case)


@pytest.mark.filterwarnings("ignore:dynamo_subclass_fix. code that uses")
@pytest.mark.parametrize(
    "program",
    [lambda x, w: product(x, w.data), lambda x, w: product(x, w.clone()), lambda x, w: product(product(x, w), w.data)],
    ids=["data", "clone", "both"],
)
def test_plain_tensor_stays_plain_when_inductor_drops_a_step(program):
    operands = torch.ones(2), weight(torch.ones(2))
    assert_same(Compiler("inductor")(program)(*operands), program(*operands))


SOLVERS = {
    "cholesky": lambda a: torch.linalg.cholesky(a, upper=True),
    "inv": lambda a: torch.linalg.inv(a),
    "inverse": lambda a: a.inverse(),
    "solve": lambda a: torch.linalg.solve(a, a + 1),
    "lu_factor": lambda a: torch.linalg.lu_factor(a)[0],
}


@pytest.mark.parametrize(("name", "backend"), [*((name, "aot_eager") for name in SOLVERS), ("cholesky", "inductor")])
def test_singular_matrix_raises(name, backend):
    solve, regular = SOLVERS[name], (torch.eye(2) * 4).as_subclass(Marked)
    run = Compiler(backend)(solve)
    assert_same(run(regular), solve(regular))
    with pytest.raises(RuntimeError) as eager:
        solve(regular * 0)
    with pytest.raises(eager.type, match="singular|positive-definite|is zero"):
        run(regular * 0)


@pytest.mark.filterwarnings("error:dynamo_subclass_fix")
def test_kernel_gets_a_dictionary_that_has_been_replaced(same_as_eager):
    def program(x, w):
        w.__dict__ = {"scale": 7.0}
        return product(x, w)

    same_as_eager(lambda compile: compile(program)(torch.ones(2), weight(torch.ones(2))), graphs=None)


def test_system_is_solved_under_autocast(same_as_eager):
    def program(a):
        with torch.autocast("cpu", torch.bfloat16):
            return torch.linalg.solve(a @ a, a @ a.t())

    same_as_eager(lambda compile: compile(program)((torch.eye(2) * 2).as_subclass(Marked)))


LIBRARY = torch.library.Library("operator_kernels_composite", "DEF")
LIBRARY.define("scaled(Tensor x, Tensor w) -> Tensor")
LIBRARY.impl("scaled", lambda x, w: x * w * getattr(w, "scale", 1.0), "CompositeImplicitAutograd")


def test_composite_kernel_sees_the_attributes(same_as_eager):
    def case(compile):
        w = Scaled(torch.randn(3))
        w.scale = 2.0
        return compile(lambda x: torch.ops.operator_kernels_composite.scaled(x, w))(torch.randn(3))

    same_as_eager(case, graphs=None)


@torch.library.custom_op("operator_kernels::count_calls", mutates_args=())
def count_calls(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    w.calls = getattr(w, "calls", 0) + 1
    return x * w.calls


count_calls.register_fake(lambda x, w: torch.empty_like(x))


def test_kernel_gives_a_written_weight_a_new_attribute(same_as_eager):
    def case(compile):
        w = Scaled(torch.randn(3), requires_grad=False)
        run = compile(lambda x: count_calls(x, w.mul_(2)))
        return run(torch.randn(3)), run(torch.randn(3)), w

    same_as_eager(case, graphs=None)


def test_kernel_sees_a_write_to_what_the_weight_holds_under_another_name(same_as_eager):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = weight(torch.ones(2))
            self.register_buffer("scale", torch.ones(2))
            self.weight.scale = self.scale

        def forward(self, x):
            self.scale.add_(x)
            return product(x, self.weight)

    def case(compile):
        layer = compile(Layer())
        return [layer(torch.ones(2)) for _ in range(2)]

    same_as_eager(case, graphs=None)
