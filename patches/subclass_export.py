"""Export replaces a weight by a fake tensor, which has neither its class nor its attributes."""

import torch

import dynamo_subclass_fix  # noqa: F401


class Doubling(torch.nn.Parameter):
    def t(self):
        return self.data.t() * 2


class Layer(torch.nn.Linear):
    def forward(self, x):
        return x @ self.weight.t()


def main():
    layer, x = Layer(4, 4), torch.randn(2, 4)
    layer.weight = Doubling(layer.weight.data, requires_grad=False)
    program = torch.export.export(layer, (x,), strict=False)
    assert torch.allclose(program.module()(x), layer(x)), "the program ignores the weight's class"


if __name__ == "__main__":
    main()
