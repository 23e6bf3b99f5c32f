import pytest
import torch
from qlora_models import base_model, batch

from harness import needs_torch

outputs = pytest.importorskip("transformers.modeling_outputs")
pytestmark = needs_torch(2, 6, "the patch is not available")


@pytest.mark.parametrize("by_key", [False, True])
def test_write_to_a_model_output_from_outside_is_kept(same_result, by_key):
    def program(output, x):
        if by_key:
            output["hidden_states"] = (x * 2,)
        else:
            output.hidden_states = (x * 2,)
        return x + 1

    same_result(program, lambda: outputs.BaseModelOutput(torch.ones(2)), lambda: torch.ones(2), graphs=None)


def test_model_with_a_cache_is_one_graph(same_as_eager):
    same_as_eager(lambda compile: compile(base_model(None, use_cache=True).eval())(batch()["input_ids"]).logits)


def test_setting_that_is_added_between_calls_is_noticed(same_as_eager):
    def case(compile):
        config, run = base_model(None, layers=0).config, compile(lambda x, config: x * getattr(config, "gain", 1))
        first = run(torch.ones(2), config)
        config.gain = 2
        return first, run(torch.ones(2), config)

    same_as_eager(case, graphs=2)


def test_model_output_leaves_a_function_whose_module_has_not_imported_torch(same_result):
    namespace = {"outputs": outputs, "__name__": __name__}
    exec("def program(x): return outputs.BaseModelOutput(x + 1)", namespace)
    same_result(namespace["program"], lambda: torch.ones(2))


def test_hidden_states_are_eagers(same_as_eager):
    """transformers 5 installs hooks for them during the first call, which breaks the graph."""

    def case(compile):
        model = base_model(None, use_cache=True).eval()
        result = compile(model)(batch()["input_ids"], output_hidden_states=True)
        return result.logits, result.hidden_states

    same_as_eager(case, graphs=None)


def test_result_is_whole_after_a_break_in_a_layer(same_as_eager):
    def case(compile):
        model = base_model(None)
        model.model.layers[0].mlp.register_forward_hook(lambda *_: torch._dynamo.graph_break())
        return dict(compile(model)(**batch()))

    same_as_eager(case, graphs=None)
