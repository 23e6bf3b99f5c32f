import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from subclass_zoo import Shifting, Weight
from torch.fx.experimental.proxy_tensor import make_fx

import dynamo_subclass_fix
from harness import Compiler, assert_same, needs_torch

pytestmark = needs_torch(2, 4, "the patch is not available")


def while_another_thread_compiles(call):
    """The result of `call()`, made while AOTAutograd is in the middle of tracing another function."""
    paused, resume = threading.Event(), threading.Event()

    @torch.compiler.allow_in_graph
    def pause(x):
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY):
            paused.set()
            assert resume.wait(60)
        return x + 1

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(Compiler(fullgraph=False)(lambda x: pause(x)), torch.ones(2))
        assert paused.wait(60)
        try:
            result = call()
        finally:
            resume.set()
        assert_same(other.result(), torch.full((2,), 2.0))
    return result


def model():
    layer = torch.nn.Linear(3, 3)
    layer.weight = Weight(layer.weight.detach())
    return torch.nn.Sequential(layer, torch.nn.Tanh())


@pytest.mark.parametrize("make", [lambda: lambda x: x.cos() * 2, model], ids=["function", "module"])
@pytest.mark.parametrize("cls", [torch.Tensor, Shifting])
def test_call_runs_its_graph_while_another_thread_compiles(make, cls):
    def counting(graph, inputs):
        return lambda *inputs: (runs.append(None), graph(*inputs))[1]

    program, x, runs = make(), torch.randn(3, 3).as_subclass(cls), []
    compiled = torch.compile(program, backend=counting)
    compiled(x)
    assert_same(while_another_thread_compiles(lambda: compiled(x)), program(x))
    assert len(runs) == 2


def outcome(run):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    try:
        result = run()
    except RuntimeError as error:
        result = str(error)
    counters = torch._dynamo.utils.counters
    return result, dict(counters["frames"]), sum(counters["graph_break"].values())


@pytest.mark.parametrize("trace", [torch.fx.symbolic_trace, lambda f: make_fx(f)(torch.ones(2))], ids=["fx", "make_fx"])
def test_tracing_a_compiled_function_on_its_own_thread_ends_as_on_stock(trace):
    def run():
        compiled = torch.compile(lambda x: x.sin(), backend="eager")
        return trace(lambda x: compiled(x)).code

    with dynamo_subclass_fix.disabled():
        stock = outcome(run)
    assert outcome(run) == stock


def test_compiling_inside_compiled_code_adds_no_frames():
    def program(layer, x):
        return torch.compile(layer, backend="eager")(x.sin()).cos().tolist()

    def run():
        return torch.compile(program, backend="eager")(layer, torch.ones(3))

    layer = torch.nn.Linear(3, 3)
    with dynamo_subclass_fix.disabled("concurrent-calls"):
        stock = outcome(run)
    assert outcome(run) == stock
