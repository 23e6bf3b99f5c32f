import logging

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from harness import Compiler, assert_same, needs_torch

transformers = pytest.importorskip("transformers")
pytestmark = needs_torch(2, 4, "the patch is not available")
log = transformers.utils.logging.get_logger("tests.once")
forget_messages = logging.Logger.warning_once.cache_clear


@pytest.fixture(autouse=True)
def heard_by_the_root_logger(monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    monkeypatch.setattr(logging.getLogger("transformers"), "handlers", [])
    forget_messages()


@pytest.mark.parametrize("fullgraph", [True, False])
def test_message_appears_once_in_one_graph(same_output, fullgraph):
    def layer(x):
        log.warning_once("in the layer, of %d", 2)
        return x.sin()

    def program(x):
        x = x + 1
        log.warning_once("in the model")
        for _ in range(2):
            x = checkpoint(layer, x, use_reentrant=False)
        return x

    assert len(same_output(program, before_each=forget_messages, fullgraph=fullgraph)) == 1


def test_message_keeps_its_place_among_other_output(same_output):
    def program(x):
        x = x + 1
        print("before")
        log.warning_once("once")
        log.warning_advice("each time")
        return x

    same_output(program, before_each=forget_messages)


def test_message_is_not_lost_when_the_graph_raises(transcript):
    def program(x):
        index = x.long() + 100
        log.warning_once("about to index")
        return x[index]

    with transcript() as stream, pytest.raises(IndexError):
        Compiler(fullgraph=False)(program)(torch.ones(1))
    assert stream.getvalue().endswith("warning_once: about to index\n")


def test_branch_that_is_not_taken_says_nothing(transcript):
    def unlikely(x):
        log.warning_once("taken")
        return x + 1

    with transcript() as stream, pytest.raises(Exception, match="cond"):
        Compiler()(lambda x: torch.cond(x.sum() < 0, unlikely, torch.sin, (x,)))(torch.ones(2))
    assert "taken" not in stream.getvalue()


@needs_torch(2, 5, "Dynamo cannot build a ModelOutput")
@pytest.mark.parametrize("fullgraph", [True, False])
def test_llama_without_a_loss_type_is_one_graph(transcript, fullgraph):
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, use_cache=False, **sizes))
    model.loss_type = None
    if "loss_type" not in vars(transformers.LlamaForCausalLM(model.config)):
        model.config.loss_type = "unknown"  # Releases before 4.48 look here, and take None for "by the class's name".
    tokens, compile, seen = torch.randint(16, (2, 4)), Compiler("eager", fullgraph), []
    for run in (model, compile(model)):
        forget_messages()
        with transcript() as stream:
            losses = [run(input_ids=tokens, labels=tokens).loss for _ in range(2)]
        seen.append((stream.getvalue(), losses))
    assert seen[0][0].count("was set in the config but it is unrecogni") == 1
    assert_same(seen[1], seen[0])
    assert len(compile.graphs) == 1
