"""A peft model enters a generator-based context manager on every call, which Dynamo cannot trace."""

import peft
import torch

import dynamo_subclass_fix  # noqa: F401


def main():
    layers = torch.nn.Sequential(torch.nn.Linear(4, 4))
    model = peft.get_peft_model(layers, peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False))
    x = torch.randn(2, 4)
    torch.testing.assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x))


if __name__ == "__main__":
    main()
