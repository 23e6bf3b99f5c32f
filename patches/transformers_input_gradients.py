"""For gradient checkpointing, transformers hooks `requires_grad_()` onto the frozen embedding."""

import torch
import transformers

import dynamo_subclass_fix  # noqa: F401


def main():
    config = transformers.LlamaConfig(vocab_size=8, hidden_size=8, num_attention_heads=1, num_hidden_layers=0)
    model = transformers.LlamaModel(config).requires_grad_(False)
    model.enable_input_require_grads()

    def embed(tokens):
        return model.embed_tokens(tokens) * 2

    tokens = torch.tensor([1, 2, 3])
    result = torch.compile(embed, backend="aot_eager", fullgraph=True)(tokens)
    assert result.requires_grad
    torch.testing.assert_close(result, embed(tokens))


if __name__ == "__main__":
    main()
