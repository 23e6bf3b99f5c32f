import pytest
import torch

from harness import Compiler, assert_same, needs_torch

outputs = pytest.importorskip("transformers.modeling_outputs")
pytestmark = needs_torch(2, 4, "the patches are not available")


@pytest.mark.parametrize(
    ("keys", "fullgraph"), [(("loss", "logits"), True), (("logits", "loss"), False), (("loss", "extra"), False)]
)
def test_output_made_from_a_dict_has_its_keys_in_its_order(keys, fullgraph):
    def program(x):
        output = outputs.CausalLMOutput({keys[0]: x + 1, keys[1]: x + 2})
        return output[0] * 2, output.loss * 2, list(output.keys())

    x = torch.ones(2)
    assert_same(Compiler(fullgraph=fullgraph)(program)(x), program(x))
