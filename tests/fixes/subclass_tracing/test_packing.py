"""The program's hooks on saved tensors, beside instances that the graph makes."""

import contextlib
import functools

import pytest
import torch
from subclass_zoo import Bare
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from harness import Compiler


def spare_weights(tensor):
    return tensor if isinstance(tensor, Bare) else tensor.round()


class Sparing:
    def __call__(self, tensor):
        return spare_weights(tensor)


def project(x, w):
    return x @ w.t()


def operands():
    torch.manual_seed(0)
    return torch.randn(2, 3, requires_grad=True), torch.randn(3, 3).as_subclass(Bare)


PACKERS = [spare_weights, functools.partial(spare_weights), Sparing(), Sparing().__call__]


@pytest.mark.parametrize("pack", PACKERS, ids=["function", "partial", "object", "method"])
def test_hook_that_spares_weights_spares_a_transposed_one(same_as_eager, pack):
    def case(compile):
        (x, w), run = operands(), compile(project)
        run(x, w)
        with saved_tensors_hooks(pack, lambda tensor: tensor):
            y = run(x, w)
        y.sum().backward()
        return x.grad

    same_as_eager(case, graphs=None)


@pytest.mark.parametrize("pack", PACKERS, ids=["function", "partial", "object", "method"])
def test_whole_graph_refuses_a_hook_that_asks_for_the_class(pack):
    with saved_tensors_hooks(pack, lambda tensor: tensor), pytest.raises(RuntimeError, match="hook-sees-write"):
        Compiler()(project)(*operands())


@pytest.mark.parametrize("hooks", [save_on_cpu, lambda: saved_tensors_hooks(lambda t: t.clone(), lambda t: t)])
def test_hooks_that_treat_all_tensors_alike_cost_no_graph(same_as_eager, hooks):
    def case(compile):
        x, w = operands()
        with hooks():
            y = compile(project)(x, w)
        y.sum().backward()
        return x.grad

    same_as_eager(case)


def test_checkpoint_round_a_compiled_block_keeps_one_graph_under_any_hooks():
    compiler = Compiler(fullgraph=False)
    (x, w), run = operands(), compiler(project)
    for hooks in (contextlib.nullcontext(), saved_tensors_hooks(spare_weights, lambda tensor: tensor)):
        with hooks:
            y = checkpoint(lambda x: run(x, w), x, use_reentrant=False)
        y.as_subclass(torch.Tensor).sum().backward()
    assert len(compiler.graphs) == 1
    torch.testing.assert_close(x.grad, 2 * w.as_subclass(torch.Tensor).sum(0).expand(2, 3))


class Selective:
    def __init__(self):
        self.kinds = (Bare,)

    def spares(self, tensor):
        return isinstance(tensor, self.kinds)

    def pack(self, tensor):
        return tensor if self.spares(tensor) else tensor.round()


def test_class_that_a_hook_reaches_through_a_method_and_an_attribute_counts():
    hooks = saved_tensors_hooks(Selective().pack, lambda tensor: tensor)
    with hooks, pytest.raises(RuntimeError, match="hook-sees-write"):
        Compiler()(project)(*operands())


@pytest.mark.parametrize("fullgraph", [False, True])
def test_type_of_a_device_is_not_the_class(fullgraph):
    compiler = Compiler(fullgraph=fullgraph)
    with saved_tensors_hooks(lambda t: t.cpu() if t.device.type == "cuda" else t, lambda t: t):
        compiler(project)(*operands())
    assert [len(graph.graph.find_nodes(op="placeholder")) for graph in compiler.graphs] == [2]


def test_hook_finds_a_weight_as_the_base_of_its_transpose(same_as_eager):
    class Frozen(torch.nn.Parameter):
        pass

    def case(compile):
        (x, w), bases = operands(), []
        w, run = Frozen(w.as_subclass(torch.Tensor), False), compile(lambda x, w: torch.nn.functional.linear(x, w))
        run(x, w)
        with saved_tensors_hooks(lambda t: bases.append(isinstance(t._base, Frozen)) or t, lambda t: t):
            run(x, w)
        return bases

    same_as_eager(case, graphs=None)


def test_hook_that_keeps_its_argument_gets_the_instance(same_as_eager):
    def case(compile):
        kept = []
        with saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
            compile(project)(*operands())
        return sorted(type(tensor).__name__ for tensor in kept)

    same_as_eager(case, graphs=None)


def test_hook_that_keeps_a_copy_costs_no_break():
    compiler, kept = Compiler(fullgraph=False), []
    with saved_tensors_hooks(lambda tensor: kept.append(tensor.clone()), lambda _: kept.pop()):
        compiler(project)(*operands())
    assert [len(graph.graph.find_nodes(op="placeholder")) for graph in compiler.graphs] == [2]
    assert any("t" in str(node.target).split(".") for node in compiler.graphs[0].graph.nodes)
