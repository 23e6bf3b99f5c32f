"""Blocks that are compiled one by one share their graphs in `generate`, and leave the cache as eager does."""

import pytest
import torch
from qlora_models import base_model, batch, four_bit, with_adapters
from torch._dynamo.testing import CompileCounterWithBackend

import dynamo_subclass_fix
from harness import assert_same, needs_torch

pytest.importorskip("bitsandbytes", minversion="0.46")
transformers = pytest.importorskip("transformers")
pytestmark = needs_torch(2, 5, "modules never share a graph")
#: More than Dynamo compiles one function.
LAYERS = 10


def contents(cache):
    if isinstance(cache, tuple):  # Older releases of `generate` return it so.
        return cache
    if hasattr(cache, "layers"):
        return [(layer.keys, layer.values) for layer in cache.layers]
    return list(cache.key_cache), list(cache.value_cache), vars(cache).get("_seen_tokens")


def generate(model, tokens, **settings):
    settings |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    output = model.generate(input_ids=batch(tokens=tokens)["input_ids"][:1], max_new_tokens=4, **settings)
    return output.sequences, output.logits, contents(output.past_key_values)


def twins(layers=LAYERS, convert=four_bit, backend="aot_eager", **settings):
    eager, model = (base_model(convert, layers=layers, use_cache=True, **settings).eval() for _ in range(2))
    counter = CompileCounterWithBackend(backend)
    for block in model.model.layers:
        block.compile(backend=counter, fullgraph=True)
    return eager, model, counter


@pytest.mark.parametrize("settings", [{}, {"cache_implementation": "static"}])
def test_all_blocks_share_a_few_graphs(settings):
    eager, model, counter = twins()
    assert_same(generate(model, 6, **settings), generate(eager, 6, **settings))
    assert counter.frame_count <= 3


def test_unpadded_prompt_of_a_second_length_needs_no_break():
    eager, model, _ = twins(layers=2, backend="eager")
    for tokens in (6, 9):
        assert_same(generate(model, tokens), generate(eager, tokens))


@pytest.mark.slow
@pytest.mark.inductor
def test_adapters_and_prompts_of_other_lengths_under_inductor():
    eager, model, counter = twins(backend="inductor")
    eager, model = with_adapters(eager).eval(), with_adapters(model).eval()
    for tokens in (6, 9, 12):
        torch.testing.assert_close(generate(model, tokens), generate(eager, tokens), atol=1e-4, rtol=1e-4)
    assert counter.frame_count <= 5


class Weight(torch.nn.Parameter):
    pass


class Attention(torch.nn.Module):
    def __init__(self, layer_idx, after, kind=Weight):
        super().__init__()
        self.layer_idx, self.after, self.weight = layer_idx, after, kind(torch.full((2,), layer_idx + 1.0))

    def forward(self, x, cache):
        keys, values = cache.update(x * self.weight, x + self.weight, self.layer_idx)
        return self.after(self, keys + values, cache)


AFTERWARDS = {
    "nothing": lambda self, x, cache: x,
    "the number": lambda self, x, cache: x * self.layer_idx,
    "its length": lambda self, x, cache: x * cache.get_seq_length(self.layer_idx),
    "the first layer's length": lambda self, x, cache: x * cache.get_seq_length(),
    "a second update": lambda self, x, cache: cache.update(x, x, self.layer_idx)[0],
    "the count of tokens": lambda self, x, cache: x * getattr(cache, "_seen_tokens", 1),
}


def run(layers, order=(0, 1, 2, 0, 1, 2)):
    cache = transformers.DynamicCache()
    with torch.no_grad():
        return [layers[index](torch.ones(1, 1, 2, 2), cache) for index in order], contents(cache)


@pytest.mark.parametrize("after", AFTERWARDS)
def test_other_uses_of_the_cache_and_the_number_are_eagers(after):
    layers = [Attention(index, AFTERWARDS[after]) for index in range(3)]
    assert_same(run([torch.compile(layer, backend="eager") for layer in layers]), run(layers))


def test_layer_that_is_skipped_leaves_eagers_gap():
    layers, order = [Attention(index, AFTERWARDS["nothing"]) for index in range(3)], (0, 2, 1, 2, 0)
    compiled = [torch.compile(layer, backend="eager") for layer in layers]
    assert_same(run(compiled, order), run(layers, order))


def test_program_without_a_subclass_compiles_as_on_stock():
    def count_graphs():
        torch._dynamo.reset()
        counter = CompileCounterWithBackend("eager")
        layers = [Attention(index, AFTERWARDS["nothing"], torch.nn.Parameter) for index in range(3)]
        run([torch.compile(layer, backend=counter) for layer in layers])
        return counter.frame_count

    with dynamo_subclass_fix.disabled():
        stock = count_graphs()
    assert count_graphs() == stock
