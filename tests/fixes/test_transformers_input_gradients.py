import gc

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from harness import Compiler, assert_same, needs_torch

pytest.importorskip("transformers")
pytestmark = needs_torch(2, 4, "the patch is not available")
TOKENS = torch.tensor([1, 2, 3])


def make_inputs_require_grad(module, inputs, output):
    output.requires_grad_(True)


def embedding(hook=make_inputs_require_grad, trained=False):
    module = torch.nn.Embedding(4, 4).requires_grad_(trained)
    module.register_forward_hook(hook)
    return module


def test_reentrant_checkpoint_outside_the_graph_still_gives_gradients():
    def gradient(embed):
        layer.zero_grad()
        checkpoint(layer, embed(TOKENS), use_reentrant=True).square().sum().backward()
        return layer.weight.grad

    module, layer = embedding(), torch.nn.Linear(4, 4)
    assert_same(gradient(Compiler()(lambda tokens: module(tokens))), gradient(module))


def test_no_result_of_the_backward_graph_outlives_the_step():
    """The memory of a CUDA graph's results is reused by its next replay."""

    from dynamo_subclass_fix.fixes.transformers.transformers_input_gradients import _anchor

    def watching(graph, inputs):
        def run(*inputs):
            outputs = graph(*inputs)
            storages.extend(StorageWeakRef(output.untyped_storage()) for output in outputs if output is not None)
            return outputs

        return make_boxed_func(run)

    module, storages = embedding(), []
    _anchor.cache_clear()  # Other tests' steps would hide the first.
    backend = aot_autograd(fw_compiler=watching, bw_compiler=watching)
    compiled = torch.compile(lambda tokens: module(tokens) * 2, backend=backend, fullgraph=True)
    for _ in range(2):
        compiled(TOKENS).sum().backward()
    gc.collect()
    assert len(storages) >= 4
    assert all(storage.expired() for storage in storages)


def test_embedding_that_is_trained_keeps_its_gradient():
    def gradient(embed):
        return torch.autograd.grad(embed(TOKENS).square().sum(), module.weight)

    module = embedding(trained=True)
    assert_same(gradient(Compiler()(lambda tokens: module(tokens))), gradient(module))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_hook_is_traced_while_gradients_are_off(mode):
    def program(tokens):
        return module(tokens) * 2

    module = embedding()
    with mode():
        assert_same(Compiler()(program)(TOKENS), program(TOKENS))


def test_any_other_call_makes_a_leaf_as_before():
    def attribute(module, inputs, output):
        output.requires_grad_(True)

    module = embedding(attribute)
    result = Compiler(fullgraph=False)(lambda tokens: module(tokens))(TOKENS)
    result.sum().backward()
    assert torch.equal(result.grad, torch.ones(3, 4))


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.inductor)])
def test_embedding_that_leaves_the_graph_is_a_leaf_with_eagers_gradient(fullgraph, backend):
    def program(tokens):
        embedded = module(tokens)
        return embedded, head(embedded).square().sum()

    def attribute(run):
        calls = [run(tokens) for tokens in (TOKENS, TOKENS.flip(0), TOKENS[:2])]
        sum(loss + embedded.sum() for embedded, loss in calls).backward()
        return [(embedded, embedded.is_leaf, embedded.grad) for embedded, _ in calls]

    module, head = embedding(), torch.nn.Linear(4, 1)
    assert_same(attribute(Compiler(backend, fullgraph)(program)), attribute(program))
