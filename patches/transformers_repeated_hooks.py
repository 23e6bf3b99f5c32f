"""Each call of `enable_input_require_grads` adds a hook, and so has the model compiled again."""

import transformers

import dynamo_subclass_fix  # noqa: F401


def main():
    config = transformers.LlamaConfig(vocab_size=8, hidden_size=8, num_attention_heads=1, num_hidden_layers=0)
    model = transformers.LlamaModel(config)
    for _ in range(3):
        model.enable_input_require_grads()
    hooks = len(model.embed_tokens._forward_hooks)
    assert hooks == 1, f"the embedding has {hooks} hooks that do the same"


if __name__ == "__main__":
    main()
