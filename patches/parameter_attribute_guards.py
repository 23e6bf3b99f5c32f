"""Torch stops checking the attributes of a module's parameter once the guards have passed."""

import torch

import dynamo_subclass_fix  # noqa: F401


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(2))
        self.weight.is_packed = True
        self.pair = (self.weight,)  # 2.5 and 2.6 are wrong without the tuple too.

    def forward(self, x):
        return x + 1 if self.pair[0].is_packed else x - 1


def main():
    layer, x = Layer(), torch.zeros(2)
    compiled = torch.compile(layer, backend="eager")
    compiled(x)
    compiled(x)
    layer.weight.is_packed = False
    assert torch.equal(compiled(x), layer(x)), "silently wrong results after an attribute of a parameter has changed"


if __name__ == "__main__":
    main()
