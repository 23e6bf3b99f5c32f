"""An adapter on a bare parameter parametrises its layer for the length of each call."""

import peft
import torch

import dynamo_subclass_fix  # noqa: F401


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up = torch.nn.Parameter(torch.randn(2, 4, 4))

    def forward(self, x):
        return x @ self.up


def main():
    layers, x = torch.nn.Sequential(Experts()), torch.randn(3, 4)
    peft.get_peft_model(
        layers, peft.LoraConfig(r=2, target_modules=[], target_parameters=["0.up"], init_lora_weights=False)
    )
    result = torch.compile(lambda x: layers(x), backend="aot_eager", fullgraph=True)(x)
    torch.testing.assert_close(result, layers(x))


if __name__ == "__main__":
    main()
