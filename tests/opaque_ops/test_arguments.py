import collections
import enum
import inspect
import itertools

import pytest
import torch
from native.arithmetic import raw_scale, same_shape, scale
from torch._dynamo.backends.common import aot_autograd
from torch.fx.experimental.proxy_tensor import make_fx

from dynamo_subclass_fix import opaque
from harness import Compiler, assert_same, needs_torch

pytestmark = pytest.mark.usefixtures("patches_off")
Pair = collections.namedtuple("Pair", "low high")


class Rounding(enum.Enum):
    UP = 1


def test_c_function_is_one_operator():
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return graph

    backend = aot_autograd(fw_compiler=keep)
    x = torch.randn(5)
    pure = opaque(scale.__wrapped__, like=lambda x, factor: torch.empty(x.shape), pure=True)
    assert_same(
        torch.compile(lambda x: pure(x.sin(), 3.0).cos(), backend=backend, fullgraph=True)(x), (x.sin() * 3).cos()
    )
    (graph,) = graphs
    targets = [str(node.target) for node in graph.graph.nodes if node.op == "call_function"]
    assert [target.partition(".")[0] for target in targets] == ["aten", "dynamo_subclass_fix", "aten"]
    assert "raw_scale" in targets[1]


@pytest.mark.parametrize("backend", ["eager", "aot_eager"], indirect=True)
def test_keywords_and_defaults(same_as_eager):
    @opaque(like=lambda x, factor, *, offset: torch.empty_like(x))
    def affine(x, factor=2.0, *, offset=1):
        return raw_scale(x, factor) + offset

    same_as_eager(lambda x: (affine(x), affine(x, 3), affine(offset=5, x=x), affine(x, factor=0.5)), torch.randn(4))


def test_kernel_receives_every_kind_of_argument_as_it_was_given(backend):
    calls = []

    @opaque(like=same_shape)
    def note(x, *args, **kwargs):
        calls.append((args, kwargs))
        return x.clone()

    def program(x, y):
        return note(
            *(x, [x, y, None], (y, [1, 2.5]), 1, 1.0, True, "nf4", torch.bfloat16, None, (x.shape[0],), Pair(y, 3)),
            device=x.device,
            options={"rounding": Rounding.UP, "scale": y},
            nothing=[],
        )

    x, y = torch.randn(4), torch.arange(3)
    Compiler(backend)(program)(x, y)
    program(x, y)
    assert repr(calls[0]) == repr(calls[1])


def test_equal_constants_of_different_types_stay_apart(same_as_eager):
    @opaque(like=same_shape)
    def by_type(x, value):
        return x + len(type(value).__name__)

    same_as_eager(lambda x: [by_type(x, value) for value in (1, 1.0, True)], torch.randn(2))


def test_results_keep_their_structure(same_as_eager):
    @opaque(like=lambda x: (torch.empty_like(x), None, x.new_empty((), dtype=torch.int64)))
    def several(x):
        return raw_scale(x), None, x.argmax()

    single = opaque(lambda x: (raw_scale(x),), like=lambda x: (torch.empty_like(x),))
    named = opaque(lambda x: Pair(x - 1, x + 1), like=lambda x: Pair(torch.empty_like(x), torch.empty_like(x)))
    same_as_eager(lambda x: (several(x), single(x), named(x).high), torch.randn(4))


def test_function_without_tensor_arguments(same_as_eager):
    ramp = opaque(lambda count: raw_scale(torch.arange(count * 1.0)), like=lambda count: torch.empty(count))
    same_as_eager(lambda x: x + ramp(x.shape[0]), torch.randn(4))


def test_sizes_and_numbers_made_from_them_stay_dynamic(backend):
    @opaque(like=lambda x, rows, factor: x.new_empty(rows * 2, x.shape[1]))
    def doubled(x, rows, factor):
        assert (type(rows), factor) == (int, 1 / rows)
        return raw_scale(torch.cat([x, x]), factor)

    def program(x):
        return doubled(x, x.shape[0], 1 / x.shape[0])

    compiler = Compiler(backend)
    compiled = compiler(program)
    for rows in (3, 5, 6, 11):
        x = torch.randn(rows, 2)
        assert_same(compiled(x), program(x))
    assert len(compiler.graphs) == 2


def test_changing_float_is_followed(backend):
    compiled, x = Compiler(backend)(lambda x, factor: scale(x, factor)), torch.randn(3)
    for factor in (0.1, 0.2, 0.3, 1e-30):
        assert torch.equal(compiled(x, factor), raw_scale(x, factor))


def test_equal_calls_are_not_merged(backend):
    counter = itertools.count()
    noise = opaque(lambda x: x + next(counter), like=same_shape)
    program = Compiler(backend)(lambda w, x: w * (noise(x) - noise(x)).abs())
    assert_same(program(torch.ones(2, requires_grad=True), torch.zeros(2)).detach(), torch.ones(2))


def test_call_on_constants_does_not_run_while_compiling(backend):
    counter = itertools.count()
    tick = opaque(lambda x: x + next(counter), like=same_shape)
    program = Compiler(backend)(lambda x: x + tick(torch.tensor(0.0)))
    assert [program(torch.zeros(())).item() for _ in range(2)] == [0, 1]


def test_call_with_no_result_and_no_mutation_still_runs_in_order(backend):
    seen = []

    @opaque
    def report(x, tag):
        seen.append((tag, x.sum().item()))

    def program(x):
        report(x, "first")
        report(x + 1, "second")
        return x * 2

    Compiler(backend)(program)(torch.ones(2))
    assert seen == [("first", 2), ("second", 4)]


def test_result_that_is_an_argument_cannot_corrupt_it(backend):
    passthrough = opaque(lambda x: x, like=same_shape)
    x = torch.ones(3)
    assert Compiler(backend)(lambda x: passthrough(x))(x).data_ptr() != x.data_ptr()


def test_function_runs_under_the_callers_autocast(same_as_eager):
    @opaque(like=lambda x: torch.empty(x.shape, dtype=torch.bfloat16))
    def square(x):
        return x @ x

    with torch.autocast("cpu", torch.bfloat16):
        same_as_eager(lambda x: square(x), torch.randn(3, 3))


def test_opaque_functions_may_call_each_other(same_as_eager):
    twice = opaque(lambda x: scale(scale(x)), like=same_shape)
    same_as_eager(lambda x: twice(x), torch.randn(3))


def test_many_functions_compiled_directly_share_no_recompilation_limit():
    x = torch.randn(3)
    for factor in range(10):
        function = opaque(lambda x, factor=factor: raw_scale(x, factor), like=same_shape)
        assert_same(Compiler("eager")(function)(x), x * factor)


def test_function_is_not_traced_when_its_caller_falls_back_to_eager(backend):
    def program(x):
        for _ in range(2):
            torch._dynamo.graph_break()
            x = scale(x)
        return x

    assert_same(Compiler(backend, fullgraph=False)(program)(torch.ones(2)), torch.full((2,), 4.0))
    reasons = torch._dynamo.utils.counters["graph_break"] + torch._dynamo.utils.counters["unimplemented"]
    assert not [reason for reason in reasons if "data_ptr" in reason or "ctypes" in reason or "c_void_p" in reason]


@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_tracers_other_than_dynamo_record_the_operator(mode):
    graph = make_fx(lambda x: scale(x, 3.0) + 1, tracing_mode=mode)(torch.randn(3))
    assert_same(graph(torch.ones(3)), torch.full((3,), 4.0))


@needs_torch(2, 3, "torch.export cannot run a program in place")
def test_exported_program_runs_in_this_process():
    class Model(torch.nn.Module):
        def forward(self, x):
            return scale(x)

    exported = torch.export.export(Model(), (torch.randn(3),), strict=False)
    assert_same(exported.module()(torch.ones(3)), torch.full((3,), 2.0))


def test_decorated_function_keeps_its_name_and_signature():
    assert (scale.__name__, inspect.signature(scale)) == ("raw_scale", inspect.signature(raw_scale))
