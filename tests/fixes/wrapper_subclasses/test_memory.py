"""Aliases, views, moves and control flow."""

import contextlib
import gc

import pytest
import torch
from subclass_zoo import plain
from torch import nn
from torch.utils.checkpoint import checkpoint
from wrapper_zoo import Boxed, boxed

from dynamo_subclass_fix.torch_api.frames import is_running
from dynamo_subclass_fix.torch_api.tensors import unflatten_wrapper
from harness import Compiler, needs_torch

SHARERS = {"wrapper": Boxed, "view": lambda inner: Boxed(inner[:]), "plain": lambda inner: inner[:]}


@pytest.mark.parametrize("share", SHARERS.values(), ids=SHARERS)
@pytest.mark.parametrize("order", [(False, True), (True, False)])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_write_shows_in_an_input_that_shares_the_memory(same_as_eager, share, order, mode):
    def program(a, b):
        a.add_(1)
        return b * 2

    def case(compile):
        run, seen = compile(program), []
        with mode():
            for is_shared in order:
                inner = plain()
                seen.append((run(Boxed(inner), share(inner if is_shared else plain())), inner))
        return seen

    same_as_eager(case, graphs=None)


@needs_torch(2, 5, "a wrapper that starts within its storage runs eagerly")
def test_parts_of_one_buffer_that_do_not_overlap_are_one_graph(same_as_eager):
    def case(compile):
        buffer = torch.randn(6)
        return compile(lambda a, b: a.add_(1) * b)(Boxed(buffer[:3]), Boxed(buffer[3:])), buffer

    same_as_eager(case)


@pytest.mark.parametrize("through_wrapper", [True, False])
def test_cache_is_written_in_inference_mode(same_as_eager, through_wrapper):
    def program(cache):
        (cache if through_wrapper else cache.inner).mul_(2)
        return cache.inner + 0, cache + 0

    def case(compile):
        with torch.inference_mode():
            cache = boxed()
            return compile(program)(cache), cache

    same_as_eager(case)


def test_view_keeps_its_dynamic_size(same_as_eager):
    def case(compile):
        run, seen = compile(lambda x: x.abs().sum(-1)), []
        for batch in (5, 7):
            heads = Boxed(torch.randn(batch, 8)).view(batch, 2, 4)
            torch._dynamo.mark_dynamic(heads, 0)
            seen.append(run(heads))
        return seen

    same_as_eager(case)


@pytest.mark.parametrize(
    "prepare",
    [lambda x: x, lambda x: x * 2, lambda x: checkpoint(torch.cos, x, use_reentrant=False)],
    ids=["input", "intermediate", "checkpoint"],
)
def test_results_that_are_views_need_no_as_strided(same_as_eager, prepare):
    def program(x):
        x = prepare(x)
        return x.view(-1), x.t()[1:], x + 1

    def case(compile):
        x = boxed(requires_grad=True)
        results = compile(program)(x)
        sum(result.sum() for result in results).backward()
        results[0].inner.zero_()
        return results, x.grad

    same_as_eager(case)


def test_branch_on_a_wrapper(same_as_eager):
    def program(x, w):
        branches = (lambda x, w: x @ w), (lambda x, w: (x @ w).neg())
        if torch.compiler.is_compiling():
            return torch.cond(x.sum() > 0, *branches, (x, w))
        return branches[0 if x.sum() > 0 else 1](x, w)

    def case(compile):
        run, x, w = compile(program), torch.rand(3, 3), boxed()
        return run(x, w), run(-x, w)

    same_as_eager(case)


@pytest.mark.parametrize("steps", [0, 3])
def test_loop_over_a_wrapper(same_result, steps):
    from torch._higher_order_ops.while_loop import while_loop

    def program(count, w):
        if torch.compiler.is_compiling():
            return while_loop(lambda count, w: count > 0, lambda count, w: (count - 1, w * 2), (count, w))[1] + 0
        return w * 2**steps

    same_result(program, lambda: torch.tensor(steps), boxed)


@pytest.mark.parametrize("backend", ["aot_eager", "eager"])
def test_weight_is_swapped_and_converted_after_compiling(same_as_eager, backend):
    def case(compile):
        layer, x = nn.Linear(3, 3, bias=False), plain()
        layer.weight = nn.Parameter(boxed(), requires_grad=False)
        run = compile(lambda x: layer(x))
        seen = [run(x)]
        torch.utils.swap_tensors(layer.weight, nn.Parameter(boxed(), requires_grad=False))
        seen.append(run(x))
        layer.double().float()
        return [*seen, run(x)]

    same_as_eager(case, backend=backend)


def quantised(model):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    return model


def with_accelerate(model):
    return pytest.importorskip("accelerate").cpu_offload(model, execution_device=torch.device("cpu"))


def with_accelerates_model_hook(model):
    return pytest.importorskip("accelerate").cpu_offload_with_hook(model, execution_device=torch.device("cpu"))[0]


def with_diffusers(model):
    hooks = pytest.importorskip("diffusers.hooks")
    hooks.apply_group_offloading(model, torch.device("cpu"), offload_type="leaf_level")
    return model


@needs_torch(2, 6, "no environment of the matrix has torchao")
@pytest.mark.parametrize("offload", [with_accelerate, with_accelerates_model_hook, with_diffusers])
def test_quantised_model_is_offloaded_with_no_new_graph_for_each_move(offload):
    model, x = quantised(nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32))), torch.randn(2, 32)
    compiler = Compiler(fullgraph=False)
    with torch.no_grad():
        want, run, counts = model(x), compiler(offload(model)), []
        for _ in range(5):
            torch.testing.assert_close(run(x), want)
            counts.append(len(compiler.graphs))
    assert 0 < counts[1] == counts[-1]


def test_lone_view_of_a_trainable_result_needs_no_private_operator(same_result):
    class Strict(Boxed):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_dispatch__(func, types, args, kwargs)
            return result.inner if func is torch.ops.aten._unsafe_view.default else result

    same_result(lambda x: x.sin()[:2], lambda: Strict(plain()).requires_grad_())


def test_loop_survives_a_garbage_collection_right_after_it(monkeypatch):
    from torch._higher_order_ops.while_loop import while_loop

    from dynamo_subclass_fix.tracing.wrappers import control_flow

    def collect_and_rebuild(*parts):
        if not is_running(type(while_loop_op).__call__):
            gc.collect()
        return unflatten_wrapper(*parts)

    def program(count, w):
        return while_loop(lambda count, w: count > 0, lambda count, w: (count - 1, w * 2), (count, w))[1] + 0

    while_loop_op, w = torch.ops.higher_order.while_loop, boxed()
    monkeypatch.setattr(control_flow, "unflatten_wrapper", collect_and_rebuild)
    gc.disable()
    try:
        result = Compiler()(program)(torch.tensor(3), w)
    finally:
        gc.enable()
    assert type(result.inner) is torch.Tensor
    torch.testing.assert_close(result.inner, w.inner * 8)


def test_trained_update_that_is_merged_into_the_data_gets_no_gradient(same_as_eager):
    def program(w, low, x):
        w.data += low @ low
        return (x @ w).sum()

    def case(compile):
        w, low, x = boxed(), plain().requires_grad_(), plain().requires_grad_()
        compile(program)(w, low, x).backward()
        return w, low.grad, x.grad

    same_as_eager(case, graphs=None)
