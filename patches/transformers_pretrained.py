"""`save_pretrained` asks each weight for the address of its data, to find those that are tied."""

import tempfile

import torch
import transformers

from dynamo_subclass_fix import TraceableTensor, convert_weights


class Int8Weight(TraceableTensor):
    codes: torch.Tensor
    scale: torch.Tensor

    def dense(self):
        return self.codes * self.scale


def main():
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    model = transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    convert_weights(model, lambda weight: Int8Weight((weight * 100).to(torch.int8), torch.tensor([0.01])))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        assert hasattr(transformers.LlamaModel.from_pretrained(folder).layers[0].mlp.up_proj.weight, "codes")


if __name__ == "__main__":
    main()
