"""A quantisation script assigns a wrapper to the `.data` of a plain parameter."""

import torch

from dynamo_subclass_fix import TraceableTensor


class Int8Weight(TraceableTensor):
    codes: torch.Tensor
    scale: torch.Tensor

    def dense(self):
        return self.codes * self.scale


def main():
    layer = torch.nn.Linear(2, 2, bias=False).requires_grad_(False)
    try:
        layer.weight.data = Int8Weight(torch.ones(2, 2, dtype=torch.int8), torch.tensor([0.5]))
    except RuntimeError:
        assert layer(torch.zeros(2)).tolist() == [0, 0]
    else:
        raise AssertionError("the assignment was accepted")  # Using the layer now would end the process.


if __name__ == "__main__":
    main()
